// The variants of a session, by the node at which they start. Any thread may call these.
#ifndef TERCEL_COMPILER_VARIANT_CACHE_H
#define TERCEL_COMPILER_VARIANT_CACHE_H

#include "compiler/variant.h"

enum { MAX_VARIANTS = 64 }; // at one node; the least recently used makes way

typedef struct VariantCache VariantCache;

typedef struct VariantList {
  unsigned version;
  int count;
  Variant *items[MAX_VARIANTS]; // in the order in which to try them
} VariantList;

// A node at which a segment or host step starts.
typedef struct Site {
  atomic_uint version; // that of the list, to be read without the lock
  VariantList list;
  int hot_variants;
  OnnxNode twin;   // the node again, with a site of its own,
  OnnxGraph alone; // in a graph of its own: for a host step that has the device do its work on stand-ins
} Site;

VariantCache *variant_cache_create(Session *session); // lives in the session's arena
// Compiles the model's first segment if that needs nothing of a run.
void variant_cache_prepare(VariantCache *cache, Progress progress);
void variant_cache_settle(VariantCache *cache); // waits for the background
// Has every segment compiled anew when it next runs. No run and no compilation may be in progress.
void variant_cache_retire(VariantCache *cache);
int64_t variant_cache_compilations(const VariantCache *cache);
void variant_cache_touch(const VariantCache *cache, Variant *variant);

Site *variant_cache_site(VariantCache *cache, const OnnxNode *node);
// The caller releases each variant of the copy.
void site_copy_list(VariantCache *cache, const Site *site, VariantList *copy);
// Adds a variant for the situation. Returns false, doing nothing, if the list is no longer at the version given.
bool site_compile(VariantCache *cache, Site *site, unsigned version, Situation *situation);
// Starts to compile a variant for a hot shape on another thread; it will be tried before the others. `capture` fills
// the situation in. Returns false if it is worth asking again: the cache is busy, or the list has changed.
bool site_specialize(VariantCache *cache, Site *site, unsigned version,
                     void (*capture)(Situation *situation, void *context), void *context);

#endif
