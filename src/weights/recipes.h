// A recipe is the constant subgraph that computes a prepared weight from initialisers. Recipes are evaluated on the CPU
// and uploaded, unless an engine already holds their results.
#ifndef TERCEL_WEIGHTS_RECIPES_H
#define TERCEL_WEIGHTS_RECIPES_H

#include <stdatomic.h>

#include "weights/residency.h"

// The data of an initialiser.
typedef struct WeightSource {
  Bytes data;
  uint64_t checksum; // 0 if unknown
  bool is_inspected; // the compiler has read its values, so kernels may depend on them
  bool is_changed;   // since the weights were last prepared
} WeightSource;

typedef struct Recipe {
  Node *root; // in a graph of its own
  NodeList leaves;
  size_t bytes;
  WeightHome home; // of the result, while it is prepared
} Recipe;

typedef struct WeightPreparer {
  Device *device;
  int threads;   // 0 takes every processor
  Table sources; // by the address of their data
  atomic_int from_engine, made;
} WeightPreparer;

typedef LIST(const Recipe *) RecipeList;

Recipe recipe_create(Arena *arena, Node *root, size_t bytes);
static inline WeightSource *preparer_source(const WeightPreparer *preparer, const void *data) {
  return table_get(&preparer->sources, &data, sizeof data);
}
// Covers the computation and the contents of its leaves, so it means the same in any process.
Digest recipe_key(const WeightPreparer *preparer, const Recipe *recipe);

// `meanwhile` may be NULL. No thread is at work on return, also after a failure.
void recipes_prepare(WeightPreparer *preparer, RecipeList recipes, Progress progress, void (*meanwhile)(void *context),
                     void *context);

#endif
