// A benchmark's results as one page that needs nothing else: latency over time, and the text of the terminal.
#include <math.h>
#include <stdlib.h>

#include "bench/timing.h"
#include "output.h"

enum { WIDTH = 900, HEIGHT = 320, TICKS = 5, MOST_MARKED_SPIKES = 2000 };

static const char *const COLOURS[CAUSE_COUNT] = {"#4878a8", "#d62728", "#ff7f0e", "#bcbd22", "#8c564b",
                                                 "#9467bd", "#e377c2", "#2ca02c", "#17becf", "#7f7f7f"};

// Latency runs up a logarithmic axis.
typedef struct Plot {
  FileBuffer *file;
  double first, seconds, least, most;
} Plot;

static int column_of(const Plot *plot, const Sample *sample) {
  return (int)fmin((sample->start - plot->first) / plot->seconds * WIDTH, WIDTH - 1);
}

static double height_of(const Plot *plot, double microseconds) {
  return HEIGHT * (1 - log(fmax(microseconds, plot->least) / plot->least) / log(plot->most / plot->least));
}

static void draw_axes(const Plot *plot) {
  for (int tick = 0; tick <= TICKS; tick++) {
    double part = (double)tick / TICKS, y = HEIGHT * (1 - part);
    buffer_printf(plot->file,
                  "<path d='M0 %.1fh%d' stroke='#ddd'/><text x='-8' y='%.1f' text-anchor='end'>%.1f us</text>\n", y,
                  WIDTH, y + 4, plot->least * pow(plot->most / plot->least, part));
    buffer_printf(plot->file, "<text x='%.0f' y='%d' text-anchor='middle'>%.3g s</text>\n", WIDTH * part, HEIGHT + 20,
                  plot->seconds * part);
  }
}

// Each column spans its fastest and slowest run, so that the page stays small however many there were.
static void draw_runs(const Plot *plot, const Timing *timing) {
  double fastest[WIDTH] = {0}, slowest[WIDTH] = {0};
  for (const Sample *sample = timing->samples; sample < timing->samples + timing->count; sample++) {
    int x = column_of(plot, sample);
    fastest[x] = slowest[x] > 0 ? fmin(fastest[x], sample->total) : sample->total;
    slowest[x] = fmax(slowest[x], sample->total);
  }
  buffer_printf(plot->file, "<path stroke='%s' stroke-width='1.5' stroke-linecap='round' d='", COLOURS[NO_SPIKE]);
  for (int x = 0; x < WIDTH; x++) {
    if (slowest[x] > 0)
      buffer_printf(plot->file, "M%d %.1fV%.1f", x, height_of(plot, fastest[x]), height_of(plot, slowest[x]));
  }
  buffer_printf(plot->file, "'/>\n");
}

static void draw_spikes(const Plot *plot, const Timing *timing) {
  double least = timing->total.sorted[timing->count > MOST_MARKED_SPIKES ? timing->count - MOST_MARKED_SPIKES : 0];
  for (const Sample *sample = timing->samples; sample < timing->samples + timing->count; sample++) {
    if (sample->cause == NO_SPIKE || sample->total < least) continue;
    buffer_printf(plot->file, "<circle cx='%d' cy='%.1f' r='3' fill='%s'><title>%.1f us: %s</title></circle>\n",
                  column_of(plot, sample), height_of(plot, sample->total), COLOURS[sample->cause], sample->total,
                  CAUSES[sample->cause].name);
  }
}

static void write_page(FileBuffer *file, const Timing *timing, const Workload *workload) {
  double least = fmax(percentile(timing->total, 0), 1e-3) / 1.05;
  Plot plot = {file, INFINITY, timing->elapsed_seconds, least, fmax(percentile(timing->total, 1), least) * 1.05};
  for (size_t i = 0; i < timing->count; i++) plot.first = fmin(plot.first, timing->samples[i].start);
  buffer_printf(file, "<!doctype html>\n<meta charset='utf-8'><title>tercel bench</title>\n"
                      "<body style='font: 14px sans-serif; max-width: 1040px; margin: 2em auto'>\n<h1>");
  buffer_html(file, workload->arguments->operands.items[0], TERCEL_ESCAPE_LINE);
  buffer_printf(file, "</h1>\n<p>Latency over time on ");
  buffer_html(file, json_text(&workload->plan.json, "device"), TERCEL_ESCAPE_LINE);
  buffer_printf(file, "</p>\n<svg viewBox='-100 -10 %d %d' font-size='12'>\n", WIDTH + 140, HEIGHT + 40);
  draw_axes(&plot);
  draw_runs(&plot, timing);
  draw_spikes(&plot, timing);
  buffer_printf(file, "</svg>\n<p>");
  for (int cause = NO_SPIKE + 1; cause < CAUSE_COUNT; cause++) {
    if (timing->spikes[cause])
      buffer_printf(file, "<span style='color: %s'>&#9679;</span> %s\n", COLOURS[cause], CAUSES[cause].name);
  }
  char *text = timing_text(timing, workload);
  buffer_printf(file, "</p>\n<pre>");
  buffer_html(file, text, TERCEL_ESCAPE_LINES);
  buffer_printf(file, "</pre>\n");
  free(text);
}

Failure timing_write_html(const Timing *timing, const Workload *workload) {
  FileBuffer page = {0};
  write_page(&page, timing, workload);
  return buffer_save(&page, workload->arguments->html);
}
