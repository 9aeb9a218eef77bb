// Prepared (folded, converted and packed) weights on the device. Variants share those that have the same recipe.
#ifndef TERCEL_WEIGHTS_STORE_H
#define TERCEL_WEIGHTS_STORE_H

#include "device/device.h"
#include "engine/binary_cache.h"
#include "engine/writer.h"
#include "weights/residency.h"

typedef struct WeightStore WeightStore;

// It lives in the arena, and must outlive the plans that use it. `threads` 0 takes every processor.
WeightStore *weight_store_create(Arena *arena, const OnnxModel *model, Device *device, int threads,
                                 WeightLimits limits);
CacheCounts weight_store_counts(const WeightStore *store);
Residency *weight_store_residency(const WeightStore *store);

// One thread at a time may make the calls below.

// Returns the plan's weights, valid until its arena is destroyed. Other threads prepare them while `meanwhile` runs.
// Fails, saying what the plan needs, if it cannot run within the limits, or if it `must_fit` and would stream.
// Once it has copied the recipes, it drops the nodes of `spent`, which is NULL or the plan's graph.
const PlanWeights *weights_acquire(WeightStore *store, const Plan *plan, Graph *spent, bool must_fit,
                                   void (*meanwhile)(void *context), void *context);
void weights_note_inspections(WeightStore *store, const Graph *graph);
bool weights_were_inspected(const WeightStore *store, const OnnxTensor *tensor); // so kernels may hold its values

// Reads all that the prepared weights made from this initialiser need, so that weights_refresh needs no file.
// False if a file no longer gives it.
bool weights_keep_sources(WeightStore *store, const OnnxTensor *tensor);
// Overwrites an initialiser, which is kept, with data of its stored type. True if compiled code may depend on what was
// there.
bool weights_overwrite(WeightStore *store, const OnnxTensor *tensor, const void *data);
// Returns a tensor like this one that has its own copy of `data`. Only what is compiled from now on reads it.
OnnxTensor *weights_add(WeightStore *store, const OnnxTensor *like, const void *data);
void weights_refresh(WeightStore *store); // prepares again, in place, what was made from overwritten data

// Adds to an engine those that took work to prepare, downloading them on `queue`. No other thread may use the store.
void weights_write(WeightStore *store, Queue *queue, EngineWriter *writer);

#endif
