// Reads the library's reports and a test case's data.json.
#include "formats/json.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_DEPTH = 32, HIGH_SURROGATES = 0xD800, LOW_SURROGATES = 0xDC00, REPLACEMENT_CHARACTER = 0xFFFD };

static bool accept(const char **at, const char *token) {
  *at = after_blanks(*at);
  if (!starts_with(*at, token)) return false;
  *at += strlen(token);
  return true;
}

// Reads the four digits of a \u escape. Returns -1 if they are not there.
static int32_t parse_utf16_unit(const char **at) {
  char digits[5] = {0};
  if (strspn(*at, "0123456789abcdefABCDEF") < 4) return -1;
  memcpy(digits, *at, 4);
  *at += 4;
  return (int32_t)strtol(digits, NULL, 16);
}

// Writes an escape, or a surrogate pair of them, as UTF-8, which is always shorter. A lone surrogate, and a NUL, which
// a C string cannot hold, become the replacement character.
static size_t parse_code_point(const char **at, char *letters) {
  int32_t code = parse_utf16_unit(at);
  if (code < 0) return 0;
  if (code >> 10 == HIGH_SURROGATES >> 10 && starts_with(*at, "\\u")) {
    const char *rest = *at + 2;
    int32_t low = parse_utf16_unit(&rest);
    if (low >> 10 == LOW_SURROGATES >> 10) {
      code = 0x10000 + ((code - HIGH_SURROGATES) << 10) + (low - LOW_SURROGATES);
      *at = rest;
    }
  }
  bool is_surrogate = code >> 11 == HIGH_SURROGATES >> 11;
  return utf8_put(code && !is_surrogate ? (uint32_t)code : REPLACEMENT_CHARACTER, letters);
}

// Returns the number of bytes written, or 0 for an invalid escape.
static size_t parse_escape(const char **at, char *letters) {
  static const char NAMES[] = "\"\\/bfnrt", LETTERS[] = "\"\\/\b\f\n\r\t";
  char name = *(*at)++;
  const char *known = strchr(NAMES, name);
  if (known) *letters = LETTERS[known - NAMES];
  return known ? 1 : name == 'u' ? parse_code_point(at, letters) : 0;
}

static bool parse_string(const char **at, char **text) {
  const char *end = *at;
  while (*end && *end != '"') end += end[0] == '\\' && end[1] ? 2 : 1;
  if (!*end) return false;
  char *next = *text = allocate((size_t)(end - *at) + 1, 1);
  while (*at < end) {
    *next = *(*at)++;
    size_t count = *next == '\\' ? parse_escape(at, next) : 1;
    if (!count) return false;
    next += count;
  }
  (*at)++;
  return true;
}

static bool parse_value(const char **at, Json *json, int depth);

static bool parse_items(const char **at, Json *json, JsonKind kind, int depth) {
  const char *closer = kind == JSON_OBJECT ? "}" : "]";
  json->kind = kind;
  if (accept(at, closer)) return true;
  size_t capacity = 0;
  do {
    if (json->count == capacity) {
      capacity = capacity * 2 + 4;
      json->items = reallocate(json->items, capacity, sizeof *json->items);
    }
    Json *item = &json->items[json->count++];
    *item = (Json){0};
    if (kind == JSON_OBJECT && !(accept(at, "\"") && parse_string(at, &item->key) && accept(at, ":"))) return false;
    if (!parse_value(at, item, depth + 1)) return false;
  } while (accept(at, ","));
  return accept(at, closer);
}

static bool parse_value(const char **at, Json *json, int depth) {
  if (depth > MAX_DEPTH) return false;
  if (accept(at, "null")) return true;
  if (accept(at, "{")) return parse_items(at, json, JSON_OBJECT, depth);
  if (accept(at, "[")) return parse_items(at, json, JSON_ARRAY, depth);
  if (accept(at, "\"")) {
    json->kind = JSON_STRING;
    return parse_string(at, &json->text);
  }
  bool is_true = accept(at, "true");
  if (is_true || accept(at, "false")) {
    json->kind = JSON_BOOL;
    json->number = is_true;
    return true;
  }
  char *end = NULL;
  json->kind = JSON_NUMBER;
  json->number = strtod(*at, &end);
  bool found = end != *at;
  *at = end;
  return found;
}

Failure json_parse(const char *text, Json *json) {
  const char *at = text;
  *json = (Json){0};
  accept(&at, "\xEF\xBB\xBF"); // a byte order mark
  if (parse_value(&at, json, 0) && accept(&at, "") && !*at) return NULL;
  return text_of("invalid JSON at byte %zu", (size_t)(at - text));
}

void json_release(Json *json) {
  for (size_t i = 0; i < json->count; i++) json_release(&json->items[i]);
  free(json->items);
  free(json->key);
  free(json->text);
  *json = (Json){0};
}

const Json *json_next(const Json *list, const Json *item) {
  size_t index = item ? (size_t)(item - list->items) + 1 : 0;
  return index < list->count ? &list->items[index] : NULL;
}

const Json *json_get(const Json *object, const char *key) {
  static const Json MISSING = {0};
  JSON_EACH (member, object) {
    if (member->key && strcmp(member->key, key) == 0) return member;
  }
  return &MISSING;
}

const char *json_text(const Json *object, const char *key) {
  const char *text = json_get(object, key)->text;
  return text ? text : "";
}

double json_number(const Json *object, const char *key) { return json_get(object, key)->number; }

void json_print_text(const char *text) {
  char *inside = escaped(text, TERCEL_ESCAPE_JSON);
  printf("\"%s\"", inside);
  free(inside);
}
