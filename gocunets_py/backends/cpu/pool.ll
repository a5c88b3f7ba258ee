; The thread pool. The caller deals one stage at a time into equal hands, and works on the first. A thread thus meets
; the same part of a batch in every stage, and finds it in its own cache. One that has finished takes from the others'
; hands, and nobody waits for a worker that has not claimed an item, so a sleeping or descheduled one costs little.

; Counters that different threads write lie on different cache lines.
%Hand = type {
  i64,                             ; 0 unclaimed items: the first << 32 | their count, or 0
  ptr, ptr, i64, [12 x i64]        ; 1 the stage, 2 the bases, 3 the number of the deal
}
%Pool = type {
  i64, [15 x i64],                 ; 0 items that workers have finished
  i64, i64, i64, [13 x i64],       ; 2 threads, 3 sleepers, 4 whether to stop
  [16 x i64], [16 x i64],          ; 6 a mutex, 7 a condition variable
  [0 x %Hand]                      ; 8 one for each thread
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
  %threads.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 7
  store i64 %threads, ptr %threads.at
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

define private void @wake(ptr %pool) nounwind {
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 7
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  ret void
}

define void @stop(ptr %pool) nounwind {
  %stop.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  store atomic i64 1, ptr %stop.at seq_cst, align 8
  call void @wake(ptr %pool)
  ret void
}

define private void @do_items(ptr %stage, ptr %bases, i64 %first, i64 %count, i64 %thread, i1 %new) nounwind {
entry:
  %operands.at = getelementptr %Stage, ptr %stage, i32 0, i32 1
  %function = load ptr, ptr %stage
  %operands = load ptr, ptr %operands.at
  %end = add i64 %first, %count
  br label %each
each:
  %item = phi i64 [%first, %entry], [%next, %each]
  %fresh = phi i1 [%new, %entry], [false, %each]
  call void %function(ptr %bases, ptr %operands, i64 %item, i64 %thread, i1 %fresh)
  %next = add i64 %item, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %each, label %done
done:
  ret void
}

; Does ever smaller runs of a hand's items until none is left, and counts them. Its owner takes from the front, and
; others from the back. The stage is read after a claim, when it cannot change. `last` holds the number of the deal
; that the thread last worked on.
define private i64 @drain(ptr %hand, i1 %own, i64 %thread, ptr %last) nounwind {
entry:
  %stage.at = getelementptr %Hand, ptr %hand, i32 0, i32 1
  %bases.at = getelementptr %Hand, ptr %hand, i32 0, i32 2
  %deal.at = getelementptr %Hand, ptr %hand, i32 0, i32 3
  br label %look
look:
  %total = phi i64 [0, %entry], [%total, %claim], [%more, %work]
  %unclaimed = load atomic i64, ptr %hand monotonic, align 8
  %none = icmp eq i64 %unclaimed, 0
  br i1 %none, label %done, label %claim
claim:
  %front = lshr i64 %unclaimed, 32
  %left = and i64 %unclaimed, 4294967295
  %rounded = add i64 %left, 3
  %count = lshr i64 %rounded, 2
  %rest = sub i64 %left, %count
  %skipped = select i1 %own, i64 %count, i64 0
  %new.front = add i64 %front, %skipped
  %high = shl i64 %new.front, 32
  %packed = or i64 %high, %rest
  %emptied = icmp eq i64 %rest, 0
  %remaining = select i1 %emptied, i64 0, i64 %packed
  %exchange = cmpxchg ptr %hand, i64 %unclaimed, i64 %remaining acquire monotonic
  %claimed = extractvalue { i64, i1 } %exchange, 1
  br i1 %claimed, label %work, label %look
work:
  %stage = load ptr, ptr %stage.at
  %bases = load ptr, ptr %bases.at
  %deal = load i64, ptr %deal.at
  %earlier = load i64, ptr %last
  %new = icmp ne i64 %deal, %earlier
  store i64 %deal, ptr %last
  %back = add i64 %front, %rest
  %first = select i1 %own, i64 %front, i64 %back
  call void @do_items(ptr %stage, ptr %bases, i64 %first, i64 %count, i64 %thread, i1 %new)
  %more = add i64 %total, %count
  br label %look
done:
  ret i64 %total
}

; Drains the thread's own hand, and then each other one. The caller's items are returned, and a worker's reported.
define private i64 @help(ptr %pool, i64 %thread, ptr %last) nounwind {
entry:
  %threads.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %threads = load i64, ptr %threads.at
  br label %each
each:
  %turn = phi i64 [0, %entry], [%next, %onward]
  %total = phi i64 [0, %entry], [%sum, %onward]
  %ahead = add i64 %thread, %turn
  %owner = urem i64 %ahead, %threads
  %hand = getelementptr %Pool, ptr %pool, i32 0, i32 8, i64 %owner
  %own = icmp eq i64 %turn, 0
  %count = call i64 @drain(ptr %hand, i1 %own, i64 %thread, ptr %last)
  %sum = add i64 %total, %count
  %news = mul i64 %count, %thread
  %silent = icmp eq i64 %news, 0
  br i1 %silent, label %onward, label %report
report:
  atomicrmw add ptr %pool, i64 %count release
  br label %onward
onward:
  %next = add i64 %turn, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %each, label %done
done:
  ret i64 %sum
}

; Thread t gets the items from ceil(t * items / threads) on. The caller's hand comes last, as it need not be told.
define private void @deal(ptr %pool, ptr %stage, i64 %items, ptr %bases) nounwind {
entry:
  %threads.at = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %threads = load i64, ptr %threads.at
  %last = sub i64 %threads, 1
  %earlier.at = getelementptr %Pool, ptr %pool, i32 0, i32 8, i64 0, i32 3
  %earlier = load i64, ptr %earlier.at
  %deal = add i64 %earlier, 1
  br label %each
each:
  %owner = phi i64 [%last, %entry], [%next, %onward]
  %end = phi i64 [%items, %entry], [%first, %onward]
  %scaled = mul i64 %owner, %items
  %rounded = add i64 %scaled, %last
  %first = udiv i64 %rounded, %threads
  %count = sub i64 %end, %first
  %empty = icmp eq i64 %count, 0
  br i1 %empty, label %onward, label %give
give:
  %hand = getelementptr %Pool, ptr %pool, i32 0, i32 8, i64 %owner
  %stage.at = getelementptr %Hand, ptr %hand, i32 0, i32 1
  %bases.at = getelementptr %Hand, ptr %hand, i32 0, i32 2
  %deal.at = getelementptr %Hand, ptr %hand, i32 0, i32 3
  %high = shl i64 %first, 32
  %packed = or i64 %high, %count
  store ptr %stage, ptr %stage.at
  store ptr %bases, ptr %bases.at
  store i64 %deal, ptr %deal.at
  store atomic i64 %packed, ptr %hand release, align 8
  br label %onward
onward:
  %next = sub i64 %owner, 1
  %more = icmp ne i64 %owner, 0
  br i1 %more, label %each, label %done
done:
  fence seq_cst  ; a worker that is falling asleep sees its hand, or the caller sees the sleeper
  ret void
}

; Whether a counter came to differ from `old` within about a millisecond, which spans the Python between two steps.
; It lets other threads run meanwhile.
define private i1 @changes(ptr %counter, i64 %old) nounwind {
entry:
  br label %look
look:
  %turn = phi i64 [1, %entry], [%next, %spin], [%next, %yield]
  %now = load atomic i64, ptr %counter monotonic, align 8
  %changed = icmp ne i64 %now, %old
  %late = icmp eq i64 %turn, 32768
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
  %sleepers.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %stop.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %mutex = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %condition = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %hand = getelementptr %Pool, ptr %pool, i32 0, i32 8, i64 %thread
  %last = alloca i64
  store i64 0, ptr %last
  br label %awake
awake:
  call i64 @help(ptr %pool, i64 %thread, ptr %last)
  %posted = call i1 @changes(ptr %hand, i64 0)
  br i1 %posted, label %awake, label %tired
tired:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers.at, i64 1 seq_cst
  %left = load atomic i64, ptr %hand seq_cst, align 8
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

; Runs one or more stages, each after the one before has finished. Unless `shared`, the caller does them all.
define void @run(ptr %pool, ptr %stages, i64 %count, ptr %bases, i64 %shared) nounwind {
entry:
  %last = alloca i64
  store i64 0, ptr %last
  %unshared = icmp eq i64 %shared, 0
  %sleepers.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  br label %each
each:
  %number = phi i64 [0, %entry], [%next, %finished]
  %stage = getelementptr %Stage, ptr %stages, i64 %number
  %items.at = getelementptr %Stage, ptr %stage, i32 0, i32 2
  %items = load i64, ptr %items.at
  %single = icmp eq i64 %items, 1
  %solitary = or i1 %single, %unshared
  br i1 %solitary, label %alone, label %post
alone:
  call void @do_items(ptr %stage, ptr %bases, i64 0, i64 %items, i64 0, i1 true)
  br label %finished
post:
  %before = load atomic i64, ptr %pool monotonic, align 8
  call void @deal(ptr %pool, ptr %stage, i64 %items, ptr %bases)
  %sleepers = load atomic i64, ptr %sleepers.at seq_cst, align 8
  %asleep = icmp ne i64 %sleepers, 0
  br i1 %asleep, label %rouse, label %share
rouse:
  call void @wake(ptr %pool)
  br label %share
share:
  %mine = call i64 @help(ptr %pool, i64 0, ptr %last)
  %theirs = sub i64 %items, %mine
  %goal = add i64 %before, %theirs
  br label %check
check:
  %so.far = load atomic i64, ptr %pool acquire, align 8
  %all = icmp eq i64 %so.far, %goal
  br i1 %all, label %finished, label %wait
wait:
  call i1 @changes(ptr %pool, i64 %so.far)
  br label %check
finished:
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %each, label %done
done:
  ret void
}
