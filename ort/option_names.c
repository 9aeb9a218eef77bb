#include "option_names.h"

// Its rank, which is 0 if it has no effect.
static int translate(ProviderOptions given, size_t index, const char **key, const char **value) {
  size_t length = strlen(given.prefix);
  if (strncmp(given.keys[index], given.prefix, length) != 0) return 0;
  *key = given.keys[index] + length, *value = given.values[index];
  return tercel_option_translate(key, value);
}

const char *option_value(ProviderOptions given, const char *own_key) {
  const char *chosen = "", *key, *value;
  int best = 0;
  for (size_t i = 0; i < given.count; i++) {
    int rank = translate(given, i, &key, &value);
    if (rank > best && !strcmp(key, own_key)) best = rank, chosen = value;
  }
  return chosen;
}

void options_apply(Task *task, tercel_options *options, ProviderOptions given) {
  const char *key, *value;
  for (size_t i = 0; i < given.count; i++)
    if (translate(given, i, &key, &value) && strcmp(key, "provider") != 0 && strcmp(key, "device") != 0 &&
        strcmp(key, "stream") != 0 && strcmp(key, "shapes") != 0)
      (void)TERCEL_CALL(task, tercel_options_set(options, key, option_value(given, key)));
}

bool option_is_on(const char *value) { return value && *value && !strchr("0fF", *value); }
