// Writes JSON. A key is given for a member of an object, and is NULL otherwise.
#ifndef TERCEL_BASE_JSON_WRITER_H
#define TERCEL_BASE_JSON_WRITER_H

#include "base/text.h"

typedef struct Json {
  Text text;
  bool needs_comma;
} Json;

void json_open(Json *json, const char *key, char bracket);
void json_close(Json *json, char bracket);
void json_string(Json *json, const char *key, const char *string); // NULL gives null; bad UTF-8 is replaced
void json_integer(Json *json, const char *key, int64_t number);
void json_decimal(Json *json, const char *key, double number); // to three places
void json_boolean(Json *json, const char *key, bool truth);

#endif
