// Writes JSON.
#include "base/json_writer.h"

#include <math.h>

#include "base/escape.h"

static void quote(Text *text, const char *string) {
  text_printf(text, "\"%s\"", arena_escape(text->arena, string, ESCAPE_JSON));
}

static Text *start_item(Json *json, const char *key) {
  if (json->needs_comma) text_printf(&json->text, ", ");
  json->needs_comma = true;
  if (key) {
    quote(&json->text, key);
    text_printf(&json->text, ": ");
  }
  return &json->text;
}

void json_open(Json *json, const char *key, char bracket) {
  text_printf(start_item(json, key), "%c", bracket);
  json->needs_comma = false;
}

void json_close(Json *json, char bracket) {
  text_printf(&json->text, "%c", bracket);
  json->needs_comma = true;
}

void json_string(Json *json, const char *key, const char *string) {
  if (string)
    quote(start_item(json, key), string);
  else
    text_printf(start_item(json, key), "null");
}

void json_integer(Json *json, const char *key, int64_t number) {
  text_printf(start_item(json, key), "%lld", (long long)number);
}

void json_decimal(Json *json, const char *key, double number) {
  long long thousandths = llround(fmin(fmax(number, 0), 1e15) * 1000); // %f would follow the locale
  text_printf(start_item(json, key), "%lld.%03lld", thousandths / 1000, thousandths % 1000);
}

void json_boolean(Json *json, const char *key, bool truth) {
  text_printf(start_item(json, key), "%s", truth ? "true" : "false");
}
