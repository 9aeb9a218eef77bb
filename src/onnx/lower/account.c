// Parses signatures, and checks nodes and their lowerings against them.
#include "onnx/lower/account.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

typedef enum SignatureSection { INPUTS, OUTPUTS, ATTRIBUTES } SignatureSection;

typedef struct Word {
  SignatureSection section;
  int position; // in its section
  const char *name, *values;
  int name_length, values_length; // both 0 if the signature has no such word
  bool is_refused, may_stay_unread, is_variadic;
} Word;

// Moves `word` on to the next one at `*text`. False at the end.
static bool next_word(const char **text, const OnnxNode *node, Word *word) {
  const char *at = *text + strspn(*text, " ");
  SignatureSection section = word->section;
  int position = word->name ? word->position + 1 : 0;
  for (; *at == '-' || *at == ':'; position = 0) {
    section = *at == ':' ? ATTRIBUTES : OUTPUTS;
    at += strspn(at, "->:");
    at += strspn(at, " ");
  }
  if (!*at) return false;
  *word = (Word){section, position, .is_refused = *at == '!', .may_stay_unread = *at == '~'};
  word->name = at += strspn(at, "!~");
  at += word->name_length = (int)strcspn(at, " *=@");
  at += word->is_variadic = *at == '*';
  if (*at == '=') {
    word->values = ++at;
    at += word->values_length = (int)strcspn(at, " @");
    word->may_stay_unread |= !memchr(word->values, '|', (size_t)word->values_length);
  }
  if (*at == '@') {
    char *dots;
    long first = strtol(at + 1, &dots, 10), last = dots[2] > ' ' ? strtol(dots + 2, NULL, 10) : INT_MAX;
    bool is_misplaced = node->opset < first || node->opset > last;
    word->is_refused |= is_misplaced && !node->is_unchecked;
    word->may_stay_unread |= is_misplaced;
  }
  *text = at + strcspn(at, " ");
  return true;
}

static Word find_port(const Operator *row, const OnnxNode *node, SignatureSection section, int index) {
  Word word = {0};
  for (const char *text = row->signature; next_word(&text, node, &word);)
    if (word.section == section && (word.position == index || word.is_variadic)) return word;
  return (Word){.is_refused = !node->is_unchecked, .may_stay_unread = true};
}

static bool spells(const char *text, size_t length, const char *string) {
  return !strncmp(text, string, length) && !string[length];
}

static Word find_attribute(const Operator *row, const OnnxNode *node, const char *name) {
  Word word = {0};
  bool is_also_input = false; // as `axes` is in later opsets, where the input wins
  for (const char *text = row->signature; next_word(&text, node, &word);) {
    if (!spells(word.name, (size_t)word.name_length, name)) continue;
    is_also_input |= word.section == INPUTS;
    word.may_stay_unread |= is_also_input && node->is_unchecked;
    if (word.section == ATTRIBUTES) return word;
  }
  // ONNX reserves "__" for tools' own notes. consumed_inputs is a hint about memory that converters leave behind.
  bool is_harmless = !strncmp(name, "__", 2) || !strcmp(name, "consumed_inputs") || node->is_unchecked;
  return (Word){.is_refused = !is_harmless, .may_stay_unread = is_harmless};
}

// Where element `index` of the attribute stands among the word's values, or -1. Exporters write "" for a default.
static int value_position(const Word *word, const OnnxAttribute *attribute, int index) {
  if (attribute->strings && !attribute->strings[index].size) return 0;
  const char *value = word->values;
  for (int position = 0; value < word->values + word->values_length; position++) {
    size_t length = strcspn(value, "| @");
    char *end;
    int64_t number = strtoll(value, &end, 10);
    if (attribute->strings) {
      Bytes given = attribute->strings[index];
      if (given.size == length && !memcmp(given.data, value, length)) return position;
    } else if (end == value + length) {
      if (attribute->ints && attribute->ints[index] == number) return position;
      if (attribute->floats && attribute->floats[index] == (float)number) return position;
    }
    value += length + 1;
  }
  return -1;
}

static void begin_reason(Text *reasons, bool *has_any) {
  if (*has_any) text_printf(reasons, "; ");
  *has_any = true;
}

static void refuse_port(const Word *word, const char *kind, int index, Text *reasons, bool *has_any) {
  if (!word->is_refused) return;
  begin_reason(reasons, has_any);
  text_printf(reasons, "%s %d", kind, index);
  if (word->name) text_printf(reasons, " (%.*s)", word->name_length, word->name);
  text_printf(reasons, " is not supported");
}

static void refuse_attribute(const Word *word, const OnnxAttribute *attribute, Text *reasons, bool *has_any) {
  if (word->is_refused) {
    begin_reason(reasons, has_any);
    text_printf(reasons, "attribute '%.100s' is not supported", attribute->name);
    return;
  }
  for (int i = 0; word->values && i < attribute->count; i++) {
    if (value_position(word, attribute, i) >= 0) continue;
    begin_reason(reasons, has_any);
    text_printf(reasons, "attribute '%s' ", attribute->name);
    if (attribute->strings) text_printf(reasons, "is '%.100s', which ", (const char *)attribute->strings[i].data);
    if (attribute->ints) text_printf(reasons, "is %lld, which ", (long long)attribute->ints[i]);
    if (attribute->floats) text_printf(reasons, "is %g, which ", attribute->floats[i]);
    text_printf(reasons, "is none of %.*s", word->values_length, word->values);
    return;
  }
}

static bool refuses_opset(const Operator *row, const OnnxNode *node, Text *reasons) {
  int newest = operator_newest_opset(node->domain);
  if (!node->opset)
    text_printf(reasons, "the model does not import this domain");
  else if (node->opset > newest)
    text_printf(reasons, "the newest opset that Tercel knows is %d", newest);
  else if (node->opset < row->first_opset)
    text_printf(reasons, "this operator is supported from opset %d", row->first_opset);
  else
    return false;
  return true;
}

static int given_input_count(const OnnxNode *node) { return node->input_count - node->has_hidden_input; }

bool account_refuses(const Operator *row, const OnnxNode *node, const OnnxModel *model, Text *reasons) {
  if (!strcmp(row->domain, INTERNAL_DOMAIN)) return false; // the node that it serves is checked
  if (!node->is_unchecked && refuses_opset(row, node, reasons)) return true;
  bool has_any = false;
  for (int i = 0; i < given_input_count(node); i++) {
    Word word = find_port(row, node, INPUTS, i);
    if (node->inputs[i] >= 0) refuse_port(&word, "input", i, reasons, &has_any);
  }
  for (int i = 0; i < node->output_count; i++) {
    Word word = find_port(row, node, OUTPUTS, i);
    if (node->outputs[i] >= 0 && (!model || model->values.items[node->outputs[i]].last_use >= 0))
      refuse_port(&word, "output", i, reasons, &has_any);
  }
  for (int i = 0; i < node->attribute_count; i++) {
    Word word = find_attribute(row, node, node->attributes[i].name);
    refuse_attribute(&word, &node->attributes[i], reasons, &has_any);
  }
  return has_any;
}

struct Account {
  const Operator *row;
  const OnnxNode *node;
  bool *has_read_input, *has_read_attribute;
};

Account *account_open(Arena *arena, const Operator *row, const OnnxNode *node) {
  Account *account = NEW(arena, Account, 1);
  *account = (Account){row, node, NEW(arena, bool, node->input_count), NEW(arena, bool, node->attribute_count)};
  return account;
}

bool account_has_input(const Account *account, int index) {
  const OnnxNode *node = account->node;
  if (index < node->input_count && account->has_read_input[index]) return true;
  bool is_hidden = node->has_hidden_input && index == node->input_count - 1;
  if (account->row && !is_hidden && !find_port(account->row, node, INPUTS, index).name)
    fail(ERROR_INTERNAL, "input %d is read, but the operator's signature lacks it", index);
  return index < node->input_count && node->inputs[index] >= 0;
}

int account_read_input(Account *account, int index) {
  if (!account_has_input(account, index)) fail(ERROR_MODEL, "input %d is missing", index);
  account->has_read_input[index] = true;
  return account->node->inputs[index];
}

bool account_has_attribute(const Account *account, const char *name) {
  const OnnxAttribute *attribute = onnx_attribute(account->node, name);
  if (attribute && account->has_read_attribute[attribute - account->node->attributes]) return true;
  if (account->row && !find_attribute(account->row, account->node, name).name)
    fail(ERROR_INTERNAL, "attribute '%s' is read, but the operator's signature lacks it", name);
  return attribute;
}

const OnnxAttribute *account_read_attribute(Account *account, const char *name) {
  if (!account_has_attribute(account, name)) return NULL;
  const OnnxAttribute *attribute = onnx_attribute(account->node, name);
  account->has_read_attribute[attribute - account->node->attributes] = true;
  return attribute;
}

int account_read_choice(Account *account, const char *name) {
  const OnnxAttribute *attribute = account_read_attribute(account, name);
  if (!attribute || !attribute->count) return 0;
  Word word = find_attribute(account->row, account->node, name);
  int position = value_position(&word, attribute, 0);
  if (position < 0) fail(ERROR_UNSUPPORTED, "attribute '%s' is none of %.*s", name, word.values_length, word.values);
  return position;
}

void account_close(const Account *account) {
  const OnnxNode *node = account->node;
  if (!account->row) return;
  for (int i = 0; i < given_input_count(node); i++)
    if (node->inputs[i] >= 0 && !account->has_read_input[i] &&
        !find_port(account->row, node, INPUTS, i).may_stay_unread)
      fail(ERROR_UNSUPPORTED, "input %d is not supported in this form of the operator", i);
  for (int i = 0; i < node->attribute_count; i++) {
    const OnnxAttribute *attribute = &node->attributes[i];
    if (attribute->count && !account->has_read_attribute[i] &&
        !find_attribute(account->row, node, attribute->name).may_stay_unread)
      fail(ERROR_UNSUPPORTED, "attribute '%s' is not supported in this form of the operator", attribute->name);
  }
}
