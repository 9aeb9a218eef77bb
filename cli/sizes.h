// Resolves a model's dynamic dimensions. `inputs` and `input` are from the model's report.
#ifndef TERCEL_CLI_SIZES_H
#define TERCEL_CLI_SIZES_H

#include "formats/element.h"
#include "formats/json.h"

// The shape of an input, or the value of a named size.
typedef struct KnownShape {
  char *name;
  Shape shape;
  bool is_symbol;
} KnownShape;

typedef struct Sizes {
  KnownShape *known;
  size_t count;
} Sizes;

// Also learns the named sizes of that input, which other inputs may share.
void sizes_learn(Sizes *sizes, const Json *inputs, const char *name, Shape shape);
Failure sizes_parse(Sizes *sizes, const Json *inputs, const char *flag); // "ids=1x128", "ids=1,128" or "batch=8"
// The same with each range, as in "ids=1..8x128", replaced by a random size. Without a seed it takes the largest.
Failure sizes_draw(Sizes *sizes, const Json *inputs, const char *flag, uint64_t *seed);
// False if some size is still open; such sizes become 1.
bool sizes_resolve(const Sizes *sizes, const Json *input, Shape *shape);
char *sizes_option(const Sizes *sizes, const Json *inputs); // the library's `shapes`, or NULL if nothing is fixed
void sizes_release(Sizes *sizes);

#endif
