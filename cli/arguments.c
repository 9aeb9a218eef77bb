// The command line.
#include "arguments.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef enum FlagKind { SWITCH, TEXT, LIST, COMMA_LIST, NUMBER, WHOLE_NUMBER, LIBRARY_OPTION, ANY_OPTION } FlagKind;

typedef struct Flag {
  const char *name, *value;
  unsigned commands;
  FlagKind kind;
  size_t offset;
  double least, most;
  const char *help;
} Flag;

enum { MAKES_INPUTS = BENCH | PROFILE | INSPECT, OPENS_MODEL = RUN | TEST | COMPILE | MAKES_INPUTS };
#define FIELD(name) offsetof(Arguments, name)

static const Flag FLAGS[] = {
    {"input", "NAME=FILE", RUN | MAKES_INPUTS, LIST, FIELD(inputs), 0, 0,
     "an input from a .npy, .npz or .pb file; a .npz alone gives every array"},
    {"output-dir", "DIR", RUN, TEXT, FIELD(output_dir), 0, 0, "write each output there as a .npy file"},
    {"check", NULL, RUN, SWITCH, FIELD(check), 0, 0,
     "compare with the CPU in fp32, and name the first node that departs"},
    {"check", NULL, DEVICES, SWITCH, FIELD(check), 0, 0, "run every family of kernels on one device, against the CPU"},
    {"output", "FILE", COMPILE, TEXT, FIELD(output), 0, 0, "the engine to write; -o for short"},
    {"weightless", NULL, COMPILE, SWITCH, FIELD(weightless), 0, 0, "leave the weights out"},
    {"portable", NULL, COMPILE, SWITCH, FIELD(portable), 0, 0, "leave the device parts out"},
    {"shape", "NAME=1x128", RUN | COMPILE | MAKES_INPUTS, LIST, FIELD(shapes), 0, 0,
     "fix an input's shape, or a named size: batch=8"},
    {"runs", "N", BENCH, WHOLE_NUMBER, FIELD(runs), 1, 1e8, "timed runs on each thread (default: 2 seconds' worth)"},
    {"warmup", "N", BENCH, WHOLE_NUMBER, FIELD(warmup), 0, 1e8,
     "untimed runs before them (default: 0.2 seconds' worth)"},
    {"rate", "HZ", BENCH, NUMBER, FIELD(rate), 1e-3, 1e9, "start runs at this rate instead of back to back"},
    {"threads", "N", BENCH, WHOLE_NUMBER, FIELD(threads), 1, 1024, "threads that call the session at once (default 1)"},
    {"io", "host|device", BENCH, TEXT, FIELD(io), 0, 0, "where inputs and outputs are (default host)"},
    {"random", "NAME=1..8x512", BENCH, LIST, FIELD(ranges), 0, 0,
     "draw an input's shape, or a named size, anew for each run"},
    {"html", "FILE", BENCH, TEXT, FIELD(html), 0, 0, "write a report that plots latency over time"},
    {"op", "NAME", BENCH, TEXT, FIELD(op), 0, 0,
     "time and check one operator instead of a model, such as Linear or Conv"},
    {"size", "MxNxK,...", BENCH, COMMA_LIST, FIELD(sizes), 0, 0, "the operator's sizes"},
    {"types", "P,...", BENCH, COMMA_LIST, FIELD(types), 0, 0,
     "its types: fp32, tf32, fp16, bf16 or fp16acc (default: --precision)"},
    {"providers", "P,...", BENCH, COMMA_LIST, FIELD(providers), 0, 0, "its providers (default: --provider)"},
    {"no-bias", NULL, BENCH, SWITCH, FIELD(no_bias), 0, 0, "leave out its bias"},
    {"causal", NULL, BENCH, SWITCH, FIELD(causal), 0, 0, "make its attention causal"},
    {"html", "FILE", PROFILE, TEXT, FIELD(html), 0, 0, "write a page that shows the time each kernel loses"},
    {"trace", "FILE", PROFILE, TEXT, FIELD(trace), 0, 0, "write a Chrome trace, which Perfetto opens"},
    {"rtol", "X", TEST, NUMBER, FIELD(rtol), 0, 1e30, "relative tolerance (default: data.json's, or 1e-3)"},
    {"atol", "X", TEST, NUMBER, FIELD(atol), 0, 1e30, "absolute tolerance (default: data.json's, or 1e-7)"},
    {"relative-l2", "X", RUN | TEST | BENCH, NUMBER, FIELD(relative_l2), 0, 1e30,
     "compare by this bound on each float output's relative L2 error"},
    {"quiet", NULL, TEST, SWITCH, FIELD(quiet), 0, 0, "list only the cases that fail"},
    {"code", NULL, INSPECT, SWITCH, FIELD(code), 0, 0, "show the steps and the generated code"},
    {"json", NULL, MAKES_INPUTS | DEVICES, SWITCH, FIELD(json), 0, 0, "print JSON"},
    {"provider", "P", OPENS_MODEL | DEVICES, LIBRARY_OPTION, FIELD(provider), 0, 0,
     "auto (default), or one that 'tercel devices' lists"},
    {"device", "N", OPENS_MODEL | DEVICES, LIBRARY_OPTION, 0, 0, 0, "the provider's device (default 0)"},
    {"precision", "P", OPENS_MODEL, LIBRARY_OPTION, FIELD(precision), 0, 0,
     "fp32 (default), tf32, fp16, bf16 or fp16acc"},
    {"target", "CARD", OPENS_MODEL | DEVICES, LIBRARY_OPTION, 0, 0, 0, "compile as for this card, such as sm_86"},
    {"tune", "SECONDS", OPENS_MODEL, LIBRARY_OPTION, 0, 0, 0, "time other GPU tile sizes, and remember the best"},
    {"weights", "FILE", OPENS_MODEL, LIBRARY_OPTION, 0, 0, 0, "take the weights from this model or engine"},
    {"cache", "DIR|off", OPENS_MODEL | DEVICES, LIBRARY_OPTION, 0, 0, 0,
     "where compiled kernels are kept (TERCEL_CACHE_DIR)"},
    {"option", "KEY=VALUE", OPENS_MODEL | DEVICES, ANY_OPTION, 0, 0, 0, "any option of the library, such as threads=2"},
    {"verbose", NULL, OPENS_MODEL | DEVICES, SWITCH, FIELD(verbose), 0, 0, "print the library's log to standard error"},
    {"help", NULL, OPENS_MODEL | DEVICES, SWITCH, FIELD(help), 0, 0, "show this text"},
};

static void add_word(Words *words, const char *word) {
  words->items = reallocate(words->items, words->count + 1, sizeof *words->items);
  words->items[words->count++] = word;
}

static Failure parse_number(const Flag *flag, const char *text, double *number) {
  char *end = NULL;
  *number = strtod(text, &end);
  bool whole = flag->kind == WHOLE_NUMBER, in_range = *number >= flag->least && *number <= flag->most;
  if (end != text && !*after_blanks(end) && in_range && (!whole || *number == floor(*number))) return NULL;
  return text_of("--%s takes a %snumber from %g to %g, not '%s'", flag->name, whole ? "whole " : "", flag->least,
                 flag->most, text);
}

static Failure set_option(Arguments *arguments, const char *key, const char *value) {
  TRY(checked(tercel_options_set(arguments->options, key, value)));
  if (!strcmp(key, "provider")) arguments->provider = value;
  if (!strcmp(key, "target")) arguments->target = value;
  return ends_with(key, "weights") ? checked(tercel_options_set(arguments->reference, key, value)) : NULL;
}

static Failure set_any_option(Arguments *arguments, const char *text) {
  const char *equals = strchr(text, '=');
  if (!equals) return text_of("--option takes KEY=VALUE, not '%s'", text);
  char *key = trimmed(text, equals);
  Failure failure = set_option(arguments, key, equals + 1);
  free(key);
  return failure;
}

static Failure apply_flag(const Flag *flag, const char *value, Arguments *arguments) {
  void *field = (char *)arguments + flag->offset;
  switch (flag->kind) {
  case SWITCH: *(bool *)field = true; break;
  case TEXT: *(const char **)field = value; break;
  case LIST: add_word(field, value); break;
  case COMMA_LIST:
    for (char *word = strtok((char *)value, ","); word; word = strtok(NULL, ",")) add_word(field, word);
    break;
  case NUMBER:
  case WHOLE_NUMBER: return parse_number(flag, value, field);
  case LIBRARY_OPTION:
    if (flag->offset) *(const char **)field = value;
    return set_option(arguments, flag->name, value);
  case ANY_OPTION: return set_any_option(arguments, value);
  }
  return NULL;
}

// Takes "--name value" and "--name=value", and leaves `*words` at the last word that it used.
static Failure parse_flag(CommandBit command, char ***words, Arguments *arguments) {
  const char *word = strcmp(**words, "-h") == 0 ? "--help" : **words;
  if (command == COMPILE && strcmp(word, "-o") == 0) word = "--output";
  size_t length = strcspn(word, "=");
  for (const Flag *flag = FLAGS; flag < FLAGS + COUNT_OF(FLAGS); flag++) {
    bool named = starts_with(word, "--") && starts_with(word + 2, flag->name) && strlen(flag->name) + 2 == length;
    if (!named || !(flag->commands & command)) continue;
    if (!flag->value)
      return word[length] ? text_of("--%s takes no value", flag->name) : apply_flag(flag, "", arguments);
    const char *value = word[length] ? word + length + 1 : *++*words;
    return value ? apply_flag(flag, value, arguments) : text_of("--%s needs a value: %s", flag->name, flag->value);
  }
  return text_of("unknown flag '%.*s'", (int)length, word);
}

Failure arguments_parse(CommandBit command, char **words, Arguments *arguments) {
  *arguments = (Arguments){.io = "host",
                           .precision = "fp32",
                           .runs = -1,
                           .warmup = -1,
                           .rate = -1,
                           .threads = 1,
                           .rtol = -1,
                           .atol = -1,
                           .relative_l2 = -1};
  TRY(checked(tercel_options_create(&arguments->options)));
  TRY(checked(tercel_options_create(&arguments->reference)));
  TRY(checked(tercel_options_set(arguments->reference, "provider", "cpu")));
  TRY(checked(tercel_options_set(arguments->reference, "precision", "fp32")));
  TRY(checked(tercel_options_set(arguments->reference, "int8_activations", "off")));
  for (bool flags_ended = false; *words; words++) {
    if (flags_ended || **words != '-')
      add_word(&arguments->operands, *words);
    else if (strcmp(*words, "--") == 0)
      flags_ended = true;
    else
      TRY(parse_flag(command, &words, arguments));
  }
  if (strcmp(arguments->io, "host") == 0 || strcmp(arguments->io, "device") == 0) return NULL;
  return text_of("--io takes host or device, not '%s'", arguments->io);
}

void arguments_release(Arguments *arguments) {
  free(arguments->operands.items);
  free(arguments->inputs.items);
  free(arguments->shapes.items);
  free(arguments->ranges.items);
  free(arguments->sizes.items);
  free(arguments->types.items);
  free(arguments->providers.items);
  tercel_options_release(arguments->options);
  tercel_options_release(arguments->reference);
}

void arguments_print_flags(CommandBit command) {
  for (const Flag *flag = FLAGS; flag < FLAGS + COUNT_OF(FLAGS); flag++) {
    if (flag->commands & command)
      printf("  --%s %-*s %s\n", flag->name, 18 - (int)strlen(flag->name), flag->value ? flag->value : "", flag->help);
  }
}
