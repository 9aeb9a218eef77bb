// The half of tools/refit_costs.py that calls the library. Each mode reads lines from stdin up to an empty one.
//
//   tile-probe measure PROVIDER TARGET SECONDS FLUSH_MB
//     The lines are workloads. It prints a samples file: the card's name, its target, and then a line for each timed
//     kernel with its workload, its tile configuration and its nanoseconds, separated by tabs.
//   tile-probe list TARGET
//     The same without a device. The times are the cost model's.
//   tile-probe predict TARGET_LINE
//     The lines are samples, and TARGET_LINE is the second line of their file. It prints the card family's name and the
//     size of CostParameters on one line, and then the family's CostParameters in binary. For each CostParameters that
//     follows on stdin it writes a double for each sample: its cost, or NaN if the configuration is not a candidate.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/os/os.h"
#include "device/interpreter/interpreter.h"
#include "device/providers.h"
#include "measure.h"
#include "workload.h"

enum { MAX_LINE = 512 };

static Lines read_lines(Arena *arena) {
  Lines lines = {0};
  for (char line[MAX_LINE]; fgets(line, sizeof line, stdin) && *line != '\n';)
    LIST_PUSH(arena, &lines, arena_printf(arena, "%.*s", (int)strcspn(line, "\n"), line));
  return lines;
}

// A target is written as the name of the nearest one in the tables, the resources in which cards differ, and the shared
// memory and family of the card on which it was forced, if it was.
static void print_header(const char *card, const Target *target) {
  const char *tier = target->forces_workgroup_coopmat ? "nv2"
                     : target->workgroup_coopmat[0].m ? "best"
                     : target->subgroup_coopmat.m     ? "khr"
                                                      : "plain";
  printf("%s\n", card);
  if (target->is_portable)
    printf("%s_%d", tier, target->subgroup_size);
  else
    printf("%s", target->name);
  printf(" %d %d %d %d", target->sm_count, target->sm_shared_bytes, target->group_shared_bytes, target->max_threads);
  if (target->host_family) printf(" %d %s", target->host_shared_bytes, target->host_family->name);
  printf("\n");
}

static Target parse_target(char *line) {
  char *at = line + strcspn(line, " ");
  if (*at) *at++ = '\0';
  Target target = target_named(line);
  int *resources[] = {&target.sm_count, &target.sm_shared_bytes, &target.group_shared_bytes, &target.max_threads};
  for (int i = 0; i < COUNT_OF(resources); i++) {
    *resources[i] = (int)strtol(at, &at, 10);
    if (*resources[i] <= 0) fail(ERROR_ARGUMENT, "target %s must be followed by four positive numbers", line);
  }
  target.host_shared_bytes = (int)strtol(at, &at, 10);
  target.host_family = family_named(at + strspn(at, " "));
  return target;
}

static void close_device(void *context) {
  Device *device = context;
  device->ops->close(device);
}

static void measure(Arena *arena, char **words) {
  int64_t deadline_ns = os_now_ns() + (int64_t)(strtod(words[2], NULL) * 1e9);
  const Provider *provider = provider_named(words[0]);
  if (!provider) fail(ERROR_ARGUMENT, "name the provider to measure, such as cuda or vulkan");
  DeviceRequest request = {.threads = 1, .target = strcmp(words[1], "native") ? words[1] : NULL};
  Device *device = provider_open(provider, request);
  arena_defer(arena, close_device, device);
  if (device->target.is_cpu) fail(ERROR_ARGUMENT, "the CPU has no cost models");
  print_header(device->name, &device->target);
  measure_workloads(arena, device, read_lines(arena), deadline_ns, strtoll(words[3], NULL, 10) << 20);
}

static void list(Arena *arena, const char *name) {
  Target target = target_named(name);
  print_header("no card", &target);
  Lines lines = read_lines(arena);
  for (int i = 0; i < lines.count; i++) {
    Workload workload = workload_create(arena, &target, lines.items[i], 1, 0);
    const TileRanking *ranking = &workload.ranking;
    int ranks[MAX_SAMPLED_TILES], count = workload_sample_ranks(&workload, lines.items[i], ranks);
    for (int j = 0; j < count; j++)
      print_sample(lines.items[i], ranking->key(arena, ranking->search, ranks[j]),
                   ranking->nanoseconds(ranking->search, ranks[j]));
  }
}

typedef struct Prediction {
  TileRanking ranking;
  int rank; // ranking.count if the sample's configuration is not a candidate
} Prediction;

static Prediction *find_candidates(Arena *arena, const Target *target, Lines samples) {
  Prediction *predictions = NEW(arena, Prediction, samples.count);
  for (int i = 0; i < samples.count; i++) {
    char *workload = samples.items[i], *key = strchr(workload, '\t');
    if (!key) fail(ERROR_ARGUMENT, "the sample '%s' has no tile configuration", workload);
    *key++ = '\0';
    Prediction *p = &predictions[i];
    bool is_new = !i || strcmp(workload, samples.items[i - 1]) != 0;
    p->ranking = is_new ? workload_create(arena, target, workload, 1, 0).ranking : p[-1].ranking;
    while (p->rank < p->ranking.count && strcmp(p->ranking.key(arena, p->ranking.search, p->rank), key) != 0) p->rank++;
  }
  return predictions;
}

static void predict(Arena *arena, char *target_line) {
  Target target = parse_target(target_line);
  CardFamily family = *target.family;
  CostParameters costs = *target_costs(&target);
  family.costs = &costs;
  target.family = &family;
  target.host_family = NULL;
  Lines samples = read_lines(arena);
  const Prediction *predictions = find_candidates(arena, &target, samples);
  printf("%s %zu\n", family.name, sizeof costs);
  fwrite(&costs, sizeof costs, 1, stdout);
  while (!fflush(stdout) && fread(&costs, sizeof costs, 1, stdin) == 1)
    for (const Prediction *p = predictions; p < predictions + samples.count; p++) {
      double nanoseconds = p->rank < p->ranking.count ? p->ranking.nanoseconds(p->ranking.search, p->rank) : NAN;
      fwrite(&nanoseconds, sizeof nanoseconds, 1, stdout);
    }
}

static void run_mode(Arena *arena, void *context) {
  char **words = context;
  int count = 0;
  while (words[count]) count++;
  if (count == 6 && !strcmp(words[1], "measure"))
    measure(arena, words + 2);
  else if (count == 3 && !strcmp(words[1], "list"))
    list(arena, words[2]);
  else if (count == 3 && !strcmp(words[1], "predict"))
    predict(arena, words[2]);
  else
    fail(ERROR_ARGUMENT, "tile-probe is run by tools/refit_costs.py; tools/refit/probe.c describes its modes");
}

static void run(void *words) { with_scratch_arena(run_mode, words); }

int main(int count, char **words) {
  (void)count;
  Error error;
  if (try_call(run, words, &error)) return 0;
  fprintf(stderr, "%s\n", error.message);
  return 1;
}
