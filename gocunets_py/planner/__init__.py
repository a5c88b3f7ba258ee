"""From traced operations to a fixed list of calls: trace, differentiate, lower, fuse, place, bind."""
