// Fills weights in on the device from their recipes, or from an engine, a tensor at a time on each of a few threads.
#ifndef TERCEL_WEIGHTS_RECIPES_H
#define TERCEL_WEIGHTS_RECIPES_H

#include "runtime/session.h"

// The data of an initialiser.
typedef struct Source {
  Bytes data;
  uint64_t checksum; // 0 if unknown
  bool is_inspected; // by the compiler
  bool is_changed;   // since the weights were last prepared
} Source;

typedef struct Recipe {
  Node *root; // in a graph of its own
  NodeList leaves;
  size_t bytes;
  Memory memory;
} Recipe;

typedef struct Preparer {
  Session *session;
  Table sources; // by the address of their data
  atomic_int from_engine, made;
} Preparer;

typedef LIST(const Recipe *) RecipeList;

Recipe recipe_create(Arena *arena, Node *root, size_t bytes);
static inline Source *preparer_source(const Preparer *preparer, const void *data) {
  return table_get(&preparer->sources, &data, sizeof data);
}
// Covers the computation and the contents of its leaves, so it means the same in any process.
Digest recipe_key(const Preparer *preparer, const Recipe *recipe);

// `meanwhile` may be NULL. No thread is at work on return, also after a failure.
void recipes_prepare(Preparer *preparer, RecipeList recipes, Progress progress, void (*meanwhile)(void *context),
                     void *context);

#endif
