// Resolves a model's dynamic dimensions from --shape, --random and the given inputs.
#include "sizes.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const Shape *find_known(const Sizes *sizes, const char *name, bool is_symbol) {
  for (size_t i = sizes->count; i-- > 0;) {
    const KnownShape *known = &sizes->known[i];
    if (known->is_symbol == is_symbol && strcmp(known->name, name) == 0) return &known->shape;
  }
  return NULL;
}

static void add_known(Sizes *sizes, const char *name, Shape shape, bool is_symbol) {
  sizes->known = reallocate(sizes->known, sizes->count + 1, sizeof *sizes->known);
  sizes->known[sizes->count++] = (KnownShape){text_of("%s", name), shape, is_symbol};
}

static const Json *find_input(const Json *inputs, const char *name) {
  JSON_EACH (input, inputs) {
    if (strcmp(json_text(input, "name"), name) == 0) return input;
  }
  return NULL;
}

static bool has_symbol(const Json *inputs, const char *name) {
  JSON_EACH (input, inputs) {
    JSON_EACH (size, json_get(input, "shape")) {
      if (size->text && strcmp(size->text, name) == 0) return true;
    }
  }
  return false;
}

void sizes_learn(Sizes *sizes, const Json *inputs, const char *name, Shape shape) {
  const Json *input = find_input(inputs, name);
  if (!input) return;
  add_known(sizes, name, shape, false);
  const Json *declared = json_get(input, "shape");
  for (size_t axis = 0; axis < declared->count && axis < (size_t)shape.rank; axis++) {
    const char *symbol = declared->items[axis].text;
    if (symbol) add_known(sizes, symbol, (Shape){1, {shape.sizes[axis]}}, true);
  }
}

// Also as Python prints it, "(1, 3)" or "[1, 3]", and with multiplication signs.
static bool parse_sizes(const char *text, Shape *shape) {
  static const char TIMES[] = "\xc3\x97";
  text = after_blanks(text);
  int closing = *text == '(' ? ')' : *text == '[' ? ']' : 0;
  for (text += closing != 0;;) {
    text = after_blanks(text);
    if (*text < '0' || *text > '9' || shape->rank == MAX_AXES) return false;
    char *end = NULL;
    errno = 0;
    shape->sizes[shape->rank++] = strtoll(text, &end, 10);
    if (errno) return false;
    text = after_blanks(end);
    if (closing && text[0] == ',' && text[1] == closing) text++;
    if (*text == closing) return !closing || !*after_blanks(text + 1);
    if (!*text || (!strchr("xX,", *text) && !starts_with(text, TIMES))) return false;
    text += starts_with(text, TIMES) ? strlen(TIMES) : 1;
  }
}

static Failure learn_named(Sizes *sizes, const Json *inputs, const char *name, Shape shape) {
  if (find_input(inputs, name)) {
    sizes_learn(sizes, inputs, name, shape);
  } else if (has_symbol(inputs, name)) {
    if (shape.rank != 1) return text_of("--shape: '%s' names one size, so it takes one number", name);
    add_known(sizes, name, shape, true);
  } else {
    Failure failure = text_of("--shape: no input or size is named '%s'; the inputs are", name);
    JSON_EACH (input, inputs) {
      append(&failure, " '%s'", json_text(input, "name"));
    }
    return failure;
  }
  return NULL;
}

Failure sizes_parse(Sizes *sizes, const Json *inputs, const char *flag) {
  const char *equals = strrchr(flag, '=');
  Shape shape = {0};
  if (!parse_sizes(equals ? equals + 1 : flag, &shape) || (!equals && inputs->count != 1))
    return text_of("--shape takes NAME=1x3x224x224, not '%s'", flag);
  if (!equals) return learn_named(sizes, inputs, json_text(inputs->items, "name"), shape);
  char *name = text_of("%.*s", (int)(equals - flag), flag);
  if (!find_input(inputs, name) && !has_symbol(inputs, name)) {
    free(name);
    name = trimmed(flag, equals);
  }
  Failure failure = learn_named(sizes, inputs, name, shape);
  free(name);
  return failure;
}

// Appends a size from the range, such as "1..8", that the text starts with. Returns its end, or NULL if it is invalid.
static const char *draw_size(const char *text, uint64_t *seed, char **drawn) {
  char *end = NULL;
  unsigned long long low = strtoull(text, &end, 10), high = low;
  const char *dots = after_blanks(end);
  if (starts_with(dots, "..") && isdigit((unsigned char)*after_blanks(dots + 2))) high = strtoull(dots + 2, &end, 10);
  if (low > high || high > INT32_MAX) return NULL;
  append(drawn, "%llu", seed ? low + (unsigned long long)(random_fraction(seed) * (double)(high - low + 1)) : high);
  return end;
}

// With a number in the place of each range, the flag is a shape.
Failure sizes_draw(Sizes *sizes, const Json *inputs, const char *flag, uint64_t *seed) {
  const char *equals = strrchr(flag, '='), *cursor = equals;
  char *drawn = text_of("%.*s", equals ? (int)(equals - flag) : 0, flag);
  while (cursor && *cursor) {
    size_t length = strcspn(cursor, "0123456789");
    append(&drawn, "%.*s", (int)length, cursor);
    cursor += length;
    if (*cursor) cursor = draw_size(cursor, seed, &drawn);
  }
  bool is_shape = cursor && parse_sizes(drawn + (equals - flag) + 1, &(Shape){0});
  Failure failure =
      is_shape ? sizes_parse(sizes, inputs, drawn) : text_of("--random takes NAME=1..8x1..512, not '%s'", flag);
  free(drawn);
  return failure;
}

bool sizes_resolve(const Sizes *sizes, const Json *input, Shape *shape) {
  const Shape *given = find_known(sizes, json_text(input, "name"), false);
  *shape = given ? *given : (Shape){0};
  if (given) return true;
  const Json *declared = json_get(input, "shape");
  bool settled = declared->kind == JSON_ARRAY;
  for (const Json *size = json_next(declared, NULL); size && shape->rank < MAX_AXES; size = json_next(declared, size)) {
    const Shape *symbol = size->text ? find_known(sizes, size->text, true) : NULL;
    bool is_fixed = size->kind == JSON_NUMBER && size->number < 0x1p63;
    shape->sizes[shape->rank++] = symbol ? symbol->sizes[0] : is_fixed ? (int64_t)size->number : 1;
    settled = settled && (symbol || is_fixed);
  }
  return settled;
}

char *sizes_option(const Sizes *sizes, const Json *inputs) {
  char *option = NULL;
  JSON_EACH (input, inputs) {
    Shape shape;
    if (!sizes->count || !sizes_resolve(sizes, input, &shape) || shape.rank == 0) continue;
    char *text = shape_text(shape);
    append(&option, "%s%s:%s", option ? "," : "", json_text(input, "name"), text);
    free(text);
  }
  return option;
}

void sizes_release(Sizes *sizes) {
  for (size_t i = 0; i < sizes->count; i++) free(sizes->known[i].name);
  free(sizes->known);
  *sizes = (Sizes){0};
}
