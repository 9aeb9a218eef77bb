// com.microsoft's Tokenizer, which begins scikit-learn's text pipelines. Patterns take their longest match.
#include "base/regex.h"
#include "base/utf8.h"
#include "runtime/host_ops/host.h"

typedef LIST(Bytes) Tokens;

typedef struct Tokenizer {
  Regex *token;             // or else the separators, which apply one after another
  LIST(Regex *) separators; // without either, each character is a token
  int64_t fewest_characters;
  Bytes padding;
  bool marks;
} Tokenizer;

static void *read_tokenizer(const HostCall *call) {
  Tokenizer *tokenizer = NEW(call->scratch, Tokenizer, 1);
  const OnnxAttribute *separators = host_strings(call, "separators");
  Bytes pattern = host_attribute_string(call, "tokenexp", "");
  HOST_REQUIRE(separators || pattern.size, "attribute separators or tokenexp is needed");
  if (!separators) tokenizer->token = regex_compile(call->scratch, pattern);
  for (int i = 0; separators && i < separators->count && (separators->count > 1 || separators->strings[0].size); i++)
    LIST_PUSH(call->scratch, &tokenizer->separators, regex_compile(call->scratch, separators->strings[i]));
  tokenizer->fewest_characters = host_attribute_int(call, "mincharnum", 1);
  HOST_REQUIRE(tokenizer->fewest_characters > 0, "attribute mincharnum must be positive");
  tokenizer->padding = host_attribute_string(call, "pad_value", "");
  tokenizer->marks = host_attribute_int(call, "mark", 0);
  return tokenizer;
}

static bool add_if_long(Arena *arena, const Tokenizer *tokenizer, Bytes token, Tokens *tokens) {
  int64_t characters = 0;
  for (Bytes rest = token; rest.size && characters < tokenizer->fewest_characters; characters++) utf8_take(&rest);
  if (characters == tokenizer->fewest_characters) LIST_PUSH(arena, tokens, token);
  return characters == tokenizer->fewest_characters;
}

static size_t after_character(Bytes text, size_t at) {
  Bytes rest = {text.data + at, text.size - at};
  if (rest.size) utf8_take(&rest);
  return at < text.size ? text.size - rest.size : at + 1;
}

static void find_tokens(Arena *arena, const Tokenizer *tokenizer, Bytes text, Tokens *tokens) {
  for (size_t start = 0, end; start < text.size && regex_search(tokenizer->token, text, &start, &end);)
    start = add_if_long(arena, tokenizer, (Bytes){text.data + start, end - start}, tokens)
                ? end
                : after_character(text, start);
}

static void separate(Arena *arena, const Tokenizer *tokenizer, int index, Bytes text, Tokens *tokens) {
  for (size_t first = 0, start = 0, end;
       first<text.size; first = start = end> start ? end : after_character(text, start)) {
    if (!regex_search(tokenizer->separators.items[index], text, &start, &end)) start = end = text.size;
    add_if_long(arena, tokenizer, (Bytes){text.data + first, start - first}, tokens);
  }
}

static void tokenize(Arena *arena, const Tokenizer *tokenizer, Bytes text, Tokens *tokens) {
  for (Bytes rest = text; rest.size;) {
    const uint8_t *start = rest.data;
    if (utf8_take(&rest) == UTF8_INVALID) fail(ERROR_ARGUMENT, "the input is not UTF-8");
    if (!tokenizer->token && !tokenizer->separators.count)
      LIST_PUSH(arena, tokens, (Bytes){start, (size_t)(rest.data - start)});
  }
  if (tokenizer->token) find_tokens(arena, tokenizer, text, tokens);
  Tokens pieces = {.items = &text, .count = 1};
  for (int i = 0; i < tokenizer->separators.count; i++) {
    Tokens finer = {0};
    for (int k = 0; k < pieces.count; k++)
      separate(arena, tokenizer, i, pieces.items[k], i + 1 < tokenizer->separators.count ? &finer : tokens);
    pieces = finer;
  }
}

static void run_tokenizer(HostCall *call) {
  const Tokenizer *tokenizer = host_prepared(call, read_tokenizer);
  const Value *input = host_typed(call, 0, DT_STRING);
  HOST_REQUIRE(input->type.rank == 1 || input->type.rank == 2, "the input must be [n] or [batch,n], not %s",
               value_text(input).chars);
  Tokens tokens = {0};
  int *ends = NEW(call->scratch, int, input->count + 1), width = 0;
  for (int64_t i = 0; i < input->count; i++) {
    if (tokenizer->marks) LIST_PUSH(call->scratch, &tokens, (Bytes){(const uint8_t *)"\2", 1});
    tokenize(call->scratch, tokenizer, value_strings(input)[i], &tokens);
    if (tokenizer->marks) LIST_PUSH(call->scratch, &tokens, (Bytes){(const uint8_t *)"\3", 1});
    ends[i + 1] = tokens.count;
    width = MAX(width, ends[i + 1] - ends[i]);
  }
  if (tokenizer->marks && width == 2) width = 0; // where there is no token at all, there are no marks either
  TensorType type = input->count ? type_with_axis(input->type, input->type.rank, width) : input->type;
  Value *result = host_result(call, 0, type, 1U << (type.rank - 1));
  for (int64_t i = 0; i < input->count; i++)
    for (int k = 0; k < width; k++)
      value_set_string(result, i * width + k,
                       ends[i] + k < ends[i + 1] ? tokens.items[ends[i] + k] : tokenizer->padding);
}

const HostOperator tokenizer_steps[] = {{"Tokenizer", MICROSOFT_DOMAIN, run_tokenizer}, {0}};
