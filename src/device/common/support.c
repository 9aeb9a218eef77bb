// Helpers that the GPU drivers share: object construction, scratch memory, the option `limits`, and medians.
#include "device/common/support.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct ObjectCreation {
  Arena *arena;
  size_t bytes;
  void (*set_up)(Arena *arena, void *object, void *context);
  void *context, *object;
} ObjectCreation;

static void create(void *context) {
  ObjectCreation *creation = context;
  creation->object = arena_allocate(creation->arena, 1, creation->bytes);
  creation->set_up(creation->arena, creation->object, creation->context);
}

void *object_create(size_t bytes, void (*set_up)(Arena *arena, void *object, void *context), void *context) {
  ObjectCreation creation = {arena_create(), bytes, set_up, context, NULL};
  Error error;
  if (try_call(create, &creation, &error)) return creation.object;
  arena_destroy(creation.arena);
  rethrow(&error);
}

bool run_is_repeatable(const Plan *plan, const Memory *buffers) {
  if (plan->advances_state) return false;
  for (int input = 0; input < plan->buffers.count; input++) {
    if (plan->buffers.items[input]->kind != BUFFER_INPUT) continue;
    for (int output = 0; output < plan->buffers.count; output++)
      if (plan->buffers.items[output]->kind == BUFFER_OUTPUT && !plan->buffers.items[output]->alias &&
          buffers[output].block == buffers[input].block)
        return false;
  }
  return true;
}

bool own_block_reserve(Device *device, OwnBlock *own, int64_t needed) {
  if ((uint64_t)needed <= own->bytes) return false;
  size_t bytes = MAX((size_t)needed, 2 * own->bytes);
  device->ops->release(device, own->memory.block);
  *own = (OwnBlock){0};
  *own = (OwnBlock){{device->ops->allocate(device, bytes), 0}, bytes};
  return true;
}

static const char *parse_limit(const char *text, const LimitRule *rules, int count, int *values) {
  size_t length = strcspn(text, "=,");
  for (int i = 0; i < count && text[length] == '='; i++) {
    if (strlen(rules[i].name) != length || strncmp(text, rules[i].name, length) != 0) continue;
    char *end;
    long long value = strtoll(text + length + 1, &end, 10);
    if (end == text + length + 1 || (*end && *end != ',') || value < rules[i].least || value > rules[i].most)
      fail(ERROR_ARGUMENT, "limit %s must be from %d to %d", rules[i].name, rules[i].least, rules[i].most);
    values[i] = (int)value;
    return end + (*end == ',');
  }
  char names[256] = "";
  for (int i = 0; i < count; i++)
    snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s",
             !i              ? ""
             : i + 1 < count ? ", "
                             : " and ",
             rules[i].name);
  fail(ERROR_ARGUMENT, "option limits must look like %s=0,threads=256, but has '%s'; the limits are %s", rules[0].name,
       text, names);
}

void limits_parse(const char *text, const LimitRule *rules, int count, int *values) {
  while (text && *text) text = parse_limit(text, rules, count, values);
}

static int compare_times(const void *a, const void *b) {
  double first = *(const double *)a, second = *(const double *)b;
  return (first > second) - (first < second);
}

double median_of(double *values, int count) {
  qsort(values, (size_t)count, sizeof *values, compare_times);
  return values[count / 2];
}
