// Chooses, at each node where a segment or host operator starts, the compiled variant that fits the present values.
// A context keeps its own copy of each entry of the session's variant cache, so that choosing takes no lock.
#ifndef TERCEL_RUNTIME_CONTEXT_DISPATCH_H
#define TERCEL_RUNTIME_CONTEXT_DISPATCH_H

#include "runtime/context/launch.h"

typedef struct DispatchEntry {
  const OnnxGraph *graph;
  int node;
  CacheEntry *shared;
  unsigned version;      // of the shared entry when its variants were copied
  struct HostMemo *memo; // of a host step, which alone changes it
  int variant_count;
  BoundVariant variants[MAX_VARIANTS];
} DispatchEntry;

typedef struct DispatchTable {
  Table by_node;
  LIST(DispatchEntry *) entries; // in order of first visit
  int64_t *sizes;                // the values of the symbolic sizes of the variant that was chosen last
  int size_capacity;
} DispatchTable;

DispatchEntry *dispatch_entry(Context *context, const OnnxGraph *graph, int node); // brought up to date
// Returns the first variant whose guards hold, and if possible its preferences, compiling one now if there is none.
BoundVariant *dispatch_choose(Context *context, DispatchEntry *entry);
// Asks for a variant with the present shapes as constants. Returns false if it is worth asking again later.
bool dispatch_specialize(Context *context, DispatchEntry *entry, const BoundVariant *bound);
bool dispatch_is_stale(const Context *context); // whether variants have been published since it last looked
void dispatch_trim(Context *context);           // frees the recordings and memory plans
void dispatch_release_variants(Context *context);

#endif
