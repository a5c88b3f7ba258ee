; The thread pool. The caller posts one stage at a time and works on it too. Nobody waits for a worker that has not
; claimed an item, so a sleeping or descheduled one costs little.

; Counters that different threads write lie on different cache lines.
%Pool = type {
  i64, ptr, ptr, i64, [12 x i64],  ; 0 unclaimed items, 1 the stage, 2 the bases, 3 threads
  i64, [15 x i64],                 ; 5 finished items
  i64, i64, [14 x i64],            ; 7 sleepers, 8 whether to stop
  [16 x i64], [16 x i64]           ; 10 a mutex, 11 a condition variable
}
%Stage = type { ptr, ptr, i64 }    ; its function, operands and items

declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare void @llvm.x86.sse2.pause()
declare void @llvm.aarch64.isb(i32)

define void @prepare(ptr %pool, i64 %threads) nounwind {
  %threads.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 11
  store i64 %threads, ptr %threads.at
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

define private void @wake(ptr %pool) nounwind {
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 11
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  ret void
}

define void @stop(ptr %pool) nounwind {
  %stop.at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  store atomic i64 1, ptr %stop.at seq_cst, align 8
  call void @wake(ptr %pool)
  ret void
}

define private void @do_items(ptr %stage, ptr %bases, i64 %first, i64 %count, i64 %thread) nounwind {
entry:
  %operands.at = getelementptr %Stage, ptr %stage, i32 0, i32 1
  %function = load ptr, ptr %stage
  %operands = load ptr, ptr %operands.at
  %end = add i64 %first, %count
  br label %each
each:
  %item = phi i64 [%first, %entry], [%next, %each]
  call void %function(ptr %bases, ptr %operands, i64 %item, i64 %thread)
  %next = add i64 %item, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %each, label %done
done:
  ret void
}

; Claims ever smaller runs of items until none is left. The stage is read after a claim, when it cannot change.
define private void @help(ptr %pool, i64 %thread) nounwind {
entry:
  %stage.at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %bases.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %threads.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %finished.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %threads = load i64, ptr %threads.at
  %parts = shl i64 %threads, 1
  br label %look
look:
  %left = load atomic i64, ptr %pool monotonic, align 8
  %none = icmp eq i64 %left, 0
  br i1 %none, label %done, label %claim
claim:
  %others = sub i64 %left, 1
  %extra = udiv i64 %others, %parts
  %count = add i64 %extra, 1
  %rest = sub i64 %left, %count
  %exchange = cmpxchg ptr %pool, i64 %left, i64 %rest acquire monotonic
  %claimed = extractvalue { i64, i1 } %exchange, 1
  br i1 %claimed, label %work, label %look
work:
  %stage = load ptr, ptr %stage.at
  %bases = load ptr, ptr %bases.at
  %items.at = getelementptr %Stage, ptr %stage, i32 0, i32 2
  %items = load i64, ptr %items.at
  %first = sub i64 %items, %left
  call void @do_items(ptr %stage, ptr %bases, i64 %first, i64 %count, i64 %thread)
  atomicrmw add ptr %finished.at, i64 %count release
  br label %look
done:
  ret void
}

; Whether a counter came to differ from `old` within about 200 microseconds. It lets other threads run meanwhile.
define private i1 @changes(ptr %counter, i64 %old) nounwind {
entry:
  br label %look
look:
  %turn = phi i64 [1, %entry], [%next, %spin], [%next, %yield]
  %now = load atomic i64, ptr %counter monotonic, align 8
  %changed = icmp ne i64 %now, %old
  %late = icmp eq i64 %turn, 8192
  %over = or i1 %changed, %late
  br i1 %over, label %done, label %spin
spin:
  ; RELAX
  %next = add i64 %turn, 1
  %phase = and i64 %turn, 127
  %polite = icmp eq i64 %phase, 0
  br i1 %polite, label %yield, label %look
yield:
  call i32 @sched_yield()
  br label %look
done:
  ret i1 %changed
}

define void @work(ptr %pool, i64 %thread) nounwind {
entry:
  %sleepers.at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %stop.at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 11
  br label %awake
awake:
  call void @help(ptr %pool, i64 %thread)
  %posted = call i1 @changes(ptr %pool, i64 0)
  br i1 %posted, label %awake, label %tired
tired:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers.at, i64 1 seq_cst
  %left = load atomic i64, ptr %pool seq_cst, align 8
  %stop = load atomic i64, ptr %stop.at seq_cst, align 8
  %news = or i64 %left, %stop
  %quiet = icmp eq i64 %news, 0
  br i1 %quiet, label %sleep, label %rise
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %rise
rise:
  atomicrmw sub ptr %sleepers.at, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  %stopped = icmp ne i64 %stop, 0
  br i1 %stopped, label %done, label %awake
done:
  ret void
}

; Runs one or more stages, each after the one before has finished.
define void @run(ptr %pool, ptr %stages, i64 %count, ptr %bases) nounwind {
entry:
  %stage.at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %bases.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %finished.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %sleepers.at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  br label %each
each:
  %number = phi i64 [0, %entry], [%next, %finished]
  %stage = getelementptr %Stage, ptr %stages, i64 %number
  %items.at = getelementptr %Stage, ptr %stage, i32 0, i32 2
  %items = load i64, ptr %items.at
  %single = icmp eq i64 %items, 1
  br i1 %single, label %alone, label %post
alone:
  call void @do_items(ptr %stage, ptr %bases, i64 0, i64 1, i64 0)
  br label %finished
post:
  store ptr %stage, ptr %stage.at
  store ptr %bases, ptr %bases.at
  store atomic i64 0, ptr %finished.at monotonic, align 8
  store atomic i64 %items, ptr %pool seq_cst, align 8
  %sleepers = load atomic i64, ptr %sleepers.at seq_cst, align 8
  %asleep = icmp ne i64 %sleepers, 0
  br i1 %asleep, label %rouse, label %share
rouse:
  call void @wake(ptr %pool)
  br label %share
share:
  call void @help(ptr %pool, i64 0)
  br label %check
check:
  %so.far = load atomic i64, ptr %finished.at acquire, align 8
  %all = icmp eq i64 %so.far, %items
  br i1 %all, label %finished, label %wait
wait:
  call i1 @changes(ptr %finished.at, i64 %so.far)
  br label %check
finished:
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %each, label %done
done:
  ret void
}
