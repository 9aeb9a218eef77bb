// What the plugin and the stand-in library need to run one session from many threads: a pool of idle contexts, and the
// test that lets a context keep its bindings from one run to the next.
#ifndef TERCEL_ORT_RUNNERS_H
#define TERCEL_ORT_RUNNERS_H

#include "task.h"

typedef struct PoolItem { // the first member of whatever a pool holds
  struct PoolItem *next;
} PoolItem;

typedef struct Pool {
  atomic_bool lock;
  PoolItem *idle;
} Pool;

// The item that was given back last, or NULL.
static inline void *pool_take(Pool *pool) {
  spin_lock(&pool->lock);
  PoolItem *item = pool->idle;
  if (item) pool->idle = item->next;
  spin_unlock(&pool->lock);
  return item;
}

static inline void pool_give(Pool *pool, PoolItem *item) {
  spin_lock(&pool->lock);
  item->next = pool->idle;
  pool->idle = item;
  spin_unlock(&pool->lock);
}

// `value` may be NULL.
static inline bool value_has_form(const tercel_value *value, tercel_type type, size_t rank, const int64_t *shape) {
  return value && tercel_value_type(value) == type && (size_t)tercel_value_rank(value) == rank &&
         (!rank || !memcmp(tercel_value_shape(value), shape, rank * sizeof *shape));
}

#endif
