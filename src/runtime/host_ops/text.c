// Operators that look words up: StringNormalizer and TfIdfVectorizer.
#include <math.h>
#include <string.h>

#include "runtime/host_ops/host.h"
#include "runtime/host_ops/letter_case.h"
#include "runtime/host_ops/lookup.h"

enum { KEEP_CASE, LOWER_CASE, UPPER_CASE };

typedef struct Normalizer {
  int action;
  bool is_sensitive;
  Table stops;
} Normalizer;

static void *read_normalizer(const HostCall *call) {
  Arena *arena = call->scratch;
  Normalizer *own = NEW(arena, Normalizer, 1);
  own->action = account_read_choice(call->account, "case_change_action");
  own->is_sensitive = host_attribute_int(call, "is_case_sensitive", 0);
  const char *locale = (const char *)host_attribute_string(call, "locale", "").data;
  bool has_dotless_i = !strncmp(locale, "tr", 2) || !strncmp(locale, "az", 2) || !strncmp(locale, "Turkish", 7);
  if (has_dotless_i && (own->action != KEEP_CASE || !own->is_sensitive))
    fail(ERROR_UNSUPPORTED, "the locale '%.100s' has its own capital of i, which is not supported", locale);
  const OnnxAttribute *stop_words = host_strings(call, "stopwords");
  for (int i = 0; stop_words && i < stop_words->count; i++) {
    Bytes key = own->is_sensitive ? stop_words->strings[i] : change_case(arena, stop_words->strings[i], false);
    table_put(arena, &own->stops, key.data, key.size, own);
  }
  return own;
}

static void run_normalizer(HostCall *call) {
  Arena *scratch = call->scratch;
  const Value *input = host_typed(call, 0, DT_STRING);
  TensorType type = input->type;
  HOST_REQUIRE(type.rank == 1 || (type.rank == 2 && type.sizes[0] == 1), "the input must be [n] or [1,n], not %s",
               value_text(input).chars);
  const Normalizer *own = host_prepared(call, read_normalizer);
  LIST(Bytes) kept = {0};
  for (int64_t i = 0; i < input->count; i++) {
    Bytes word = value_strings(input)[i];
    Bytes key = own->is_sensitive || !own->stops.count ? word : change_case(scratch, word, false);
    if (table_get(&own->stops, key.data, key.size)) continue;
    if (own->action != KEEP_CASE) word = change_case(scratch, word, own->action == UPPER_CASE);
    LIST_PUSH(scratch, &kept, word);
  }
  type.sizes[type.rank - 1] = MAX(kept.count, 1);
  Value *result = host_result(call, 0, type, 1U << (type.rank - 1));
  for (int i = 0; i < kept.count; i++) value_set_string(result, i, kept.items[i]);
}

// A node of the tree of n-grams.
typedef struct Gram {
  Table next;
  bool is_counted;
  int64_t column;
} Gram;

static Gram *gram_after(Gram *gram, const Value *tokens, int64_t index, Arena *grower) {
  Scalar room;
  Bytes key = element_key(tokens, index, &room);
  Gram *next = table_get(&gram->next, key.data, key.size);
  if (!next && grower) table_put(grower, &gram->next, key.data, key.size, next = NEW(grower, Gram, 1));
  return next;
}

typedef struct Vocabulary {
  Gram root;
  int64_t width, shortest, longest, most_skipped;
  const Value *pool;
  bool counts_once;
  const float *weights; // or NULL
} Vocabulary;

static void *read_vocabulary(const HostCall *call) {
  enum { MODE_TF, MODE_IDF, MODE_TFIDF };
  const Value *pool = any_attribute(call, "pool", (const char *const[]){"int64s", "strings", NULL});
  HOST_REQUIRE(pool, "attribute pool_int64s or pool_strings is needed");
  check_comparable(pool, pool);
  const OnnxAttribute *starts = host_ints(call, "ngram_counts"), *columns = host_ints(call, "ngram_indexes");
  HOST_REQUIRE(starts && columns, "attributes ngram_counts and ngram_indexes are needed");
  Vocabulary vocabulary = {.pool = pool, .shortest = host_attribute_int(call, "min_gram_length", 1)};
  vocabulary.longest = host_attribute_int(call, "max_gram_length", 1);
  vocabulary.most_skipped = host_attribute_int(call, "max_skip_count", 0);
  for (int i = 0; i < columns->count; i++) {
    HOST_REQUIRE(columns->ints[i] >= 0 && columns->ints[i] < INT32_MAX, "attribute ngram_indexes is out of range");
    vocabulary.width = MAX(vocabulary.width, columns->ints[i] + 1);
  }
  for (int length = 1, number = 0; length <= starts->count; length++) {
    int64_t at = starts->ints[length - 1], end = length < starts->count ? starts->ints[length] : pool->count;
    HOST_REQUIRE(at >= 0 && at <= end && end <= pool->count && (end - at) % length == 0 &&
                     (end - at) / length <= columns->count - number,
                 "attributes ngram_counts and ngram_indexes do not fit the pool");
    while (at < end) {
      Gram *gram = &vocabulary.root;
      for (int i = 0; i < length; i++) gram = gram_after(gram, pool, at++, call->scratch);
      gram->is_counted = length >= vocabulary.shortest;
      gram->column = columns->ints[number++];
    }
  }
  int mode = account_read_choice(call->account, "mode");
  const OnnxAttribute *weights = mode == MODE_TF ? NULL : host_floats(call, "weights");
  HOST_REQUIRE(!weights || weights->count >= vocabulary.width, "attribute weights is too short");
  vocabulary.weights = weights ? weights->floats : NULL;
  vocabulary.counts_once = mode == MODE_IDF;
  return arena_copy(call->scratch, &vocabulary, sizeof vocabulary);
}

static void count_grams(Vocabulary *vocabulary, const Value *tokens, int64_t first, int64_t end, float *counts) {
  for (int64_t skipped = 0; skipped <= MIN(vocabulary->most_skipped, end - first); skipped++) {
    for (int64_t start = first; start < end; start++) {
      Gram *gram = &vocabulary->root;
      for (int64_t length = 1, at = start; gram && length <= vocabulary->longest && at < end; length++) {
        gram = gram_after(gram, tokens, at, NULL);
        if (gram && gram->is_counted && (length > 1 || !skipped)) counts[gram->column]++;
        at += skipped + 1;
      }
    }
  }
}

static void run_vectorizer(HostCall *call) {
  const Value *input = host_tensor(call, 0);
  Vocabulary vocabulary = *(const Vocabulary *)host_prepared(call, read_vocabulary);
  check_comparable(input, vocabulary.pool);
  HOST_REQUIRE(input->type.rank <= 2, "the input must be [n] or [batch,n], not %s", value_text(input).chars);

  int64_t rows = input->type.rank == 2 ? input->type.sizes[0] : 1;
  TensorType type = {DT_F32, 1, {vocabulary.width}};
  Value *result = host_result(call, 0, input->type.rank == 2 ? type_with_axis(type, 0, rows) : type, 0);
  for (int64_t row = 0; row < rows; row++) {
    float *counts = memset((float *)result->data + row * vocabulary.width, 0, (size_t)vocabulary.width * sizeof(float));
    count_grams(&vocabulary, input, row * (input->count / rows), (row + 1) * (input->count / rows), counts);
    for (int64_t i = 0; vocabulary.counts_once && i < vocabulary.width; i++) counts[i] = MIN(counts[i], 1);
    for (int64_t i = 0; vocabulary.weights && i < vocabulary.width; i++) counts[i] *= vocabulary.weights[i];
  }
}

const HostOperator text_steps[] = {
    {"StringNormalizer", "", run_normalizer},
    {"TfIdfVectorizer", "", run_vectorizer},
    {0},
};
