// A lock for static data that is held for a few instructions. It needs no set-up, and it survives a fork.
#ifndef TERCEL_BASE_SPIN_LOCK_H
#define TERCEL_BASE_SPIN_LOCK_H

#include <stdatomic.h>

#include "base/os/os.h"

// 0 when free, and otherwise the holder's fork count plus 1. A forked child therefore takes over a lock that one of its
// parent's threads held, where it would otherwise wait for ever.
typedef atomic_uint SpinLock;

static inline void spin_lock(SpinLock *lock) {
  unsigned process = os_fork_count() + 1;
  while (atomic_exchange(lock, process) == process) os_yield();
}

static inline void spin_unlock(SpinLock *lock) { atomic_store(lock, 0); }

#endif
