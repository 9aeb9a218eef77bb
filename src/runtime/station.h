// A context's own view of a site: the variants there, each with its layout and its recordings.
#ifndef TERCEL_RUNTIME_STATION_H
#define TERCEL_RUNTIME_STATION_H

#include "compiler/variant_cache.h"
#include "plan/memory_plan.h"
#include "runtime/context.h"

enum { MAX_INSTANCES = 8 }; // of one variant; after that the least recently used is bound anew

// A variant at certain sizes.
typedef struct Instance {
  int64_t *sizes;
  Memory *buffers;
  Recording *recording;
  int64_t block_version; // of the block that holds its temporaries; 0 if they have no place
  bool is_bound;         // the recording agrees with `sizes` and `buffers`
  int64_t last_use;
  int runs_until_hot; // 0 once it has asked to be specialised
} Instance;

typedef struct Use {
  Variant *variant;
  Arena *arena; // NULL until it first runs
  Layout *layout;
  int instance_count;
  Instance *instances, *latest;
  int64_t clock;
  int64_t walk, calls;           // the last walk that ran it, and how often that did
  double *microseconds, *sample; // for each kernel: the sum over that walk, and one call's
} Use;

typedef struct Station {
  const OnnxGraph *graph;
  int node;
  Site *site;
  unsigned version;
  int use_count;
  Use uses[MAX_VARIANTS];
} Station;

// ---- station.c ----

Station *station_at(Context *context, const OnnxGraph *graph, int node); // with the site's present variants
// The first variant that fits the values, compiled now if there is none. Leaves its sizes in context->sizes.
Use *station_choose(Context *context, Station *station);
bool station_specialize(Context *context, Station *station, const Use *use); // false: worth asking again
void use_clear(const Context *context, Use *use);                            // frees all but the variant
void stations_destroy(Context *context);

// ---- launch.c ----

void launch_segment(Context *context, Station *station, Use *use);

#endif
