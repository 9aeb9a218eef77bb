// The compiled variants of a model, by the node at which they start. Any thread may call these functions.
#ifndef TERCEL_COMPILER_VARIANT_CACHE_H
#define TERCEL_COMPILER_VARIANT_CACHE_H

#include "compiler/variant.h"

enum { MAX_VARIANTS = 64 }; // at one node; beyond that the least recently used is evicted

typedef struct VariantCache VariantCache;

typedef struct VariantList {
  unsigned version;
  int count;
  Variant *items[MAX_VARIANTS]; // in the order in which to try them
} VariantList;

// The variants for one node at which a segment or a host operator starts.
typedef struct CacheEntry {
  atomic_uint version; // that of the list, to be read without the lock
  VariantList list;
  int background_variants[2]; // those asked for with fixed sizes, and with symbolic ones
  // A copy of the node, in a graph of its own and so with an entry of its own. A host operator on strings runs this
  // graph on numbers that stand for them.
  OnnxNode twin;
  OnnxGraph alone;
} CacheEntry;

VariantCache *variant_cache_create(Arena *arena, Compiler compiler); // it lives in the arena
// Compiles the first segment of the inputs' graph, unless that needs data that only a run has.
void variant_cache_precompile(VariantCache *cache, CompileInputs *inputs);
void variant_cache_settle(VariantCache *cache); // waits for the compilation in the background
// Has every segment compiled anew when it next runs. No run and no compilation may be in progress.
void variant_cache_retire(VariantCache *cache);
void variant_cache_trim(VariantCache *cache); // keeps only the most recently used variants of each node
int64_t variant_cache_compilations(const VariantCache *cache);
void variant_cache_touch(const VariantCache *cache, Variant *variant); // marks it as recently used

CacheEntry *variant_cache_entry(VariantCache *cache, const OnnxNode *node);
// The caller releases each variant of the copy.
void variant_cache_copy_list(VariantCache *cache, const CacheEntry *entry, VariantList *copy);
// Adds a variant for these inputs. Returns false, doing nothing, if the list is no longer at the version given.
bool variant_cache_compile(VariantCache *cache, CacheEntry *entry, unsigned version, CompileInputs *inputs);
// Starts to compile a faster variant on another thread. One with fixed sizes will be tried before the others. `capture`
// fills the inputs in. Returns false if it is worth asking again: the cache is busy, or the list has changed.
bool variant_cache_specialize(VariantCache *cache, CacheEntry *entry, unsigned version, bool with_symbols,
                              void (*capture)(CompileInputs *inputs, void *context), void *context);

#endif
