// Reads the library's reports and a test case's data.json.
#ifndef TERCEL_CLI_FORMATS_JSON_H
#define TERCEL_CLI_FORMATS_JSON_H

#include "support.h"

typedef enum JsonKind { JSON_NULL, JSON_BOOL, JSON_NUMBER, JSON_STRING, JSON_ARRAY, JSON_OBJECT } JsonKind;

typedef struct Json {
  JsonKind kind;
  char *key; // of an object's member
  char *text;
  double number; // of a boolean too
  struct Json *items;
  size_t count;
} Json;

// The caller releases `json`, after a failure too.
Failure json_parse(const char *text, Json *json);
void json_release(Json *json);

// A missing member reads as null, "" or 0.
const Json *json_get(const Json *object, const char *key);
const char *json_text(const Json *object, const char *key);
double json_number(const Json *object, const char *key);

#define JSON_EACH(item, list) for (const Json *item = json_next(list, NULL); item; item = json_next(list, item))
const Json *json_next(const Json *list, const Json *item);

void json_print_text(const char *text); // quoted and escaped

#endif
