// Canonical polynomials: interning, sums, products and substitution.
#include "shape/pool.h"

static _Noreturn void fail_overflow(void) { fail(ERROR_MODEL, "a size or index does not fit in 64 bits"); }
static _Noreturn void fail_complex(void) { fail(ERROR_UNSUPPORTED, "a size or index expression is too complex"); }

static int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum;
  if (__builtin_add_overflow(a, b, &sum)) fail_overflow();
  return sum;
}

static int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product)) fail_overflow();
  return product;
}

DimPool *dim_pool_create(Arena *arena) {
  DimPool *pool = NEW(arena, DimPool, 1);
  pool->arena = arena;
  return pool;
}

int64_t dim_pool_hint(const DimPool *pool, int slot) { return pool->sizes.items[slot]->hint; }

int dim_pool_size_count(const DimPool *pool) { return pool->sizes.count; }

// The atoms are in order of id. Most products and sums are a lone loop variable, and those need no table.
static const DimProduct *intern_product(const DimAtom *const *atoms, int count) {
  DimPool *pool = atoms[0]->pool;
  size_t bytes = (size_t)count * sizeof(const DimAtom *);
  DimProduct *product = count == 1 ? atoms[0]->alone : table_get(&pool->products, atoms, bytes);
  if (product) return product;
  product = arena_allocate(pool->arena, 1, sizeof *product + bytes);
  product->id = pool->product_count++;
  product->count = count;
  for (int i = 0; i < count; i++) {
    product->atoms[i] = atoms[i];
    product->has_index |= atoms[i]->has_index;
  }
  if (count == 1) return ((DimAtom *)atoms[0])->alone = product;
  table_put(pool->arena, &pool->products, atoms, bytes, product);
  return product;
}

// The terms are in order of product id, and none is zero.
static Dim intern_sum(int64_t constant, const DimTerm *terms, int count) {
  if (count <= 0) return dim_const(constant);
  if (count > MAX_TERMS) fail_complex();
  DimPool *pool = terms[0].product->atoms[0]->pool;
  int64_t key[MAX_TERMS][2];
  for (int i = 0; i < count; i++) {
    key[i][0] = terms[i].factor;
    key[i][1] = terms[i].product->id;
  }
  bool is_alone = count == 1 && terms[0].factor == 1;
  DimSum *sum = is_alone ? terms[0].product->alone : table_get(&pool->sums, key, (size_t)count * sizeof key[0]);
  if (sum) return (Dim){.constant = constant, .sum = sum};
  sum = arena_allocate(pool->arena, 1, sizeof *sum + (size_t)count * sizeof *terms);
  sum->count = count;
  for (int i = 0; i < count; i++) {
    sum->terms[i] = terms[i];
    sum->has_index |= terms[i].product->has_index;
  }
  if (is_alone)
    ((DimProduct *)terms[0].product)->alone = sum;
  else
    table_put(pool->arena, &pool->sums, key, (size_t)count * sizeof key[0], sum);
  return (Dim){.constant = constant, .sum = sum};
}

Dim dim_of_term(DimTerm term) { return intern_sum(0, &term, term.factor != 0); }
Dim dim_of_atom(const DimAtom *atom) { return dim_of_term((DimTerm){1, intern_product(&atom, 1)}); }

const DimAtom *dim_as_atom(Dim dim) {
  if (!dim.sum || dim.constant || dim.sum->count != 1) return NULL;
  DimTerm term = dim.sum->terms[0];
  return term.factor == 1 && term.product->count == 1 ? term.product->atoms[0] : NULL;
}

static DimAtom *new_atom(DimPool *pool, DimAtom atom) {
  atom.id = pool->atom_count++;
  atom.pool = pool;
  return arena_copy(pool->arena, &atom, sizeof atom);
}

Dim dim_size(DimPool *pool, const char *name, int64_t hint, int64_t low, int64_t high) {
  DimAtom *atom = new_atom(pool, (DimAtom){.kind = ATOM_SIZE, .low = low, .high = high, .hint = hint});
  atom->slot = pool->sizes.count;
  atom->name = name && *name ? arena_printf(pool->arena, "%s", name) : arena_printf(pool->arena, "n%d", atom->slot);
  LIST_PUSH(pool->arena, &pool->sizes, atom);
  return dim_of_atom(atom);
}

Dim dim_data_size(DimPool *pool, const char *name, Dim bound) {
  Dim size = dim_size(pool, name, dim_hint(bound), 0, MIN(dim_high(bound), INT32_MAX));
  pool->sizes.items[pool->sizes.count - 1]->has_data = true;
  return size;
}

bool dim_has_data(Dim dim) {
  for (int i = 0; dim.sum && i < dim.sum->count; i++)
    for (int j = 0; j < dim.sum->terms[i].product->count; j++)
      if (dim.sum->terms[i].product->atoms[j]->has_data) return true;
  return false;
}

Dim dim_index(DimPool *pool, Dim extent) {
  int64_t high = MAX(dim_interval(extent).high, 1) - 1;
  return dim_of_atom(new_atom(pool, (DimAtom){.kind = ATOM_INDEX, .has_index = true, .a = extent, .high = high}));
}

Dim dim_placeholder(DimPool *pool, int number) {
  while (pool->placeholders.count <= number) {
    // An extent of zero marks it as unknown.
    DimAtom atom = {.kind = ATOM_INDEX, .has_index = true, .high = INT64_MAX};
    atom.name = arena_printf(pool->arena, "@%d", pool->placeholders.count);
    LIST_PUSH(pool->arena, &pool->placeholders, dim_of_atom(new_atom(pool, atom)));
  }
  return pool->placeholders.items[number];
}

int dim_written_atoms(Dim dim) {
  int count = 0;
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    const DimProduct *product = dim.sum->terms[i].product;
    for (int j = 0; j < product->count; j++) count += 1 + product->atoms[j]->nested;
  }
  return count;
}

Dim dim_operation(DimAtomKind kind, Dim a, Dim b) {
  DimPool *pool = pool_of(a.sum ? a : b);
  int64_t key[] = {kind, a.constant, (intptr_t)a.sum, b.constant, (intptr_t)b.sum};
  DimAtom *atom = table_get(&pool->atoms, key, sizeof key);
  if (!atom) {
    int nested = dim_written_atoms(a) + dim_written_atoms(b);
    if (nested > MAX_WRITTEN_ATOMS) fail_complex();
    Interval range = operation_interval(kind, a, b);
    atom =
        new_atom(pool, (DimAtom){.kind = kind, .nested = nested, .a = a, .b = b, .low = range.low, .high = range.high});
    atom->has_index = dim_has_index(a) || dim_has_index(b);
    atom->has_data = dim_has_data(a) || dim_has_data(b);
    atom->hint = operation_value(kind, dim_hint(a), dim_hint(b));
    table_put(pool->arena, &pool->atoms, key, sizeof key, atom);
  }
  return dim_of_atom(atom);
}

// a + scale * b
static Dim add_scaled(Dim a, Dim b, int64_t scale) {
  int64_t constant = checked_add(a.constant, checked_mul(b.constant, scale));
  if (!b.sum || !scale) return (Dim){.constant = constant, .sum = a.sum};
  DimTerm terms[2 * MAX_TERMS];
  int count = 0, i = 0, a_count = a.sum ? a.sum->count : 0;
  for (int j = 0; j < b.sum->count; j++) {
    DimTerm term = {checked_mul(b.sum->terms[j].factor, scale), b.sum->terms[j].product};
    while (i < a_count && a.sum->terms[i].product->id < term.product->id) terms[count++] = a.sum->terms[i++];
    if (i < a_count && a.sum->terms[i].product == term.product)
      term.factor = checked_add(term.factor, a.sum->terms[i++].factor);
    if (term.factor) terms[count++] = term;
  }
  while (i < a_count) terms[count++] = a.sum->terms[i++];
  return intern_sum(constant, terms, count);
}

Dim dim_add(Dim a, Dim b) { return a.sum ? add_scaled(a, b, 1) : add_scaled(b, a, 1); }
Dim dim_sub(Dim a, Dim b) { return add_scaled(a, b, -1); }

static const DimProduct *multiply_products(const DimProduct *a, const DimProduct *b) {
  if (a->count + b->count > MAX_DEGREE) fail_complex();
  const DimAtom *atoms[MAX_DEGREE] = {a->atoms[0]};
  int count = 0;
  for (int i = 0, j = 0; i < a->count || j < b->count; count++) {
    bool take_a = j == b->count || (i < a->count && a->atoms[i]->id < b->atoms[j]->id);
    atoms[count] = take_a ? a->atoms[i++] : b->atoms[j++];
  }
  return intern_product(atoms, count);
}

Dim dim_mul(Dim a, Dim b) {
  Dim result = add_scaled(dim_const(0), a, b.constant);
  result = add_scaled(result, (Dim){.sum = b.sum}, a.constant);
  for (int i = 0; a.sum && b.sum && i < a.sum->count; i++) {
    for (int j = 0; j < b.sum->count; j++) {
      DimTerm x = a.sum->terms[i], y = b.sum->terms[j];
      DimTerm term = {checked_mul(x.factor, y.factor), multiply_products(x.product, y.product)};
      result = dim_add(result, dim_of_term(term));
    }
  }
  return result;
}

bool term_divide(DimTerm term, DimTerm divisor, Dim *quotient) {
  const DimAtom *left[MAX_DEGREE];
  int count = 0, matched = 0;
  for (int i = 0; i < term.product->count; i++) {
    if (matched < divisor.product->count && term.product->atoms[i] == divisor.product->atoms[matched])
      matched++;
    else
      left[count++] = term.product->atoms[i];
  }
  if (matched < divisor.product->count || term.factor == INT64_MIN || term.factor % divisor.factor) return false;
  int64_t factor = term.factor / divisor.factor;
  *quotient = count ? dim_of_term((DimTerm){factor, intern_product(left, count)}) : dim_const(factor);
  return true;
}

bool dim_split_atom(Dim dim, const DimAtom *atom, Dim *coefficient, Dim *rest) {
  DimTerm divisor = {1, intern_product(&atom, 1)}, others[MAX_TERMS];
  int other_count = 0;
  *coefficient = dim_const(0);
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    Dim quotient, unused;
    if (!term_divide(dim.sum->terms[i], divisor, &quotient)) {
      others[other_count++] = dim.sum->terms[i];
      continue;
    }
    if (quotient.sum && term_divide(quotient.sum->terms[0], divisor, &unused)) return false;
    *coefficient = dim_add(*coefficient, quotient);
  }
  *rest = intern_sum(dim.constant, others, other_count);
  return true;
}

static bool uses_any(Dim dim, int count, const Dim *variables);

static bool atom_uses_any(const DimAtom *atom, int count, const Dim *variables) {
  if (atom->kind != ATOM_SIZE && atom->kind != ATOM_INDEX)
    return uses_any(atom->a, count, variables) || uses_any(atom->b, count, variables);
  for (int i = 0; i < count; i++)
    if (dim_as_atom(variables[i]) == atom) return true;
  return false;
}

static bool product_uses_any(const DimProduct *product, int count, const Dim *variables) {
  for (int i = 0; i < product->count; i++)
    if (atom_uses_any(product->atoms[i], count, variables)) return true;
  return false;
}

static bool uses_any(Dim dim, int count, const Dim *variables) {
  for (int i = 0; dim.sum && i < dim.sum->count; i++)
    if (product_uses_any(dim.sum->terms[i].product, count, variables)) return true;
  return false;
}

bool dim_uses(Dim dim, Dim variable) { return uses_any(dim, 1, &variable); }

bool dim_split_linear(Dim dim, Dim variable, Dim *stride, Dim *rest) {
  const DimAtom *atom = dim_as_atom(variable);
  CHECK(atom);
  return dim_split_atom(dim, atom, stride, rest) && !dim_uses(*stride, variable) && !dim_uses(*rest, variable);
}

static Dim substitute_atom(const DimAtom *atom, int count, const Dim *from, const Dim *to) {
  for (int i = 0; i < count; i++)
    if (dim_as_atom(from[i]) == atom) return to[i];
  if (!atom_uses_any(atom, count, from)) return dim_of_atom(atom);
  Dim a = dim_substitute(atom->a, count, from, to), b = dim_substitute(atom->b, count, from, to);
  if (atom->kind == ATOM_DIV) return dim_div(a, b);
  return atom->kind == ATOM_MIN ? dim_min(a, b) : dim_max(a, b);
}

Dim dim_substitute(Dim dim, int count, const Dim *from, const Dim *to) {
  if (!uses_any(dim, count, from)) return dim;
  Dim result = dim_const(dim.constant);
  for (int i = 0; i < dim.sum->count; i++) {
    DimTerm term = dim.sum->terms[i];
    Dim value = dim_const(term.factor);
    for (int j = 0; j < term.product->count; j++)
      value = dim_mul(value, substitute_atom(term.product->atoms[j], count, from, to));
    result = dim_add(result, value);
  }
  return result;
}

bool dim_proves_multiple(Dim dim, int64_t divisor) {
  for (int i = 0; dim.sum && i < dim.sum->count; i++)
    if (dim.sum->terms[i].factor % divisor) return false;
  return dim.constant % divisor == 0;
}

static void print_atom(Text *text, const DimAtom *atom) {
  if (atom->name) {
    text_printf(text, "%s", atom->name);
  } else if (atom->kind == ATOM_INDEX) {
    text_printf(text, "i%d", atom->id);
  } else {
    text_printf(text, "%s(", atom->kind == ATOM_DIV ? "div" : atom->kind == ATOM_MIN ? "min" : "max");
    dim_print(text, atom->a);
    text_printf(text, ",");
    dim_print(text, atom->b);
    text_printf(text, ")");
  }
}

void dim_print(Text *text, Dim dim) {
  for (int i = 0; dim.sum && i < dim.sum->count; i++) {
    DimTerm term = dim.sum->terms[i];
    if (i && term.factor > 0) text_printf(text, "+");
    if (term.factor == -1)
      text_printf(text, "-");
    else if (term.factor != 1)
      text_printf(text, "%lld*", (long long)term.factor);
    for (int j = 0; j < term.product->count; j++) {
      if (j) text_printf(text, "*");
      print_atom(text, term.product->atoms[j]);
    }
  }
  if (!dim.sum)
    text_printf(text, "%lld", (long long)dim.constant);
  else if (dim.constant)
    text_printf(text, "%+lld", (long long)dim.constant);
}
