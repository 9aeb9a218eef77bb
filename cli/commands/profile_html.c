// A profile as one page that needs nothing else: a bar for each kernel, split into its roofline time and the time lost.
#include <math.h>
#include <stdlib.h>

#include "commands/profile.h"
#include "output.h"

static void write_row(FileBuffer *page, const Json *kernel, double longest) {
  double microseconds = json_number(kernel, "microseconds"), lost = json_number(kernel, "lost_microseconds");
  buffer_printf(page, "<tr><td class=n>%.1f", microseconds);
  if (json_get(kernel, "roofline_share")->kind == JSON_NUMBER)
    buffer_printf(page, "<td class=n>%.0f%%<td class=n>%.1f", 100 * json_number(kernel, "roofline_share"), lost);
  else
    buffer_printf(page, "<td><td>");
  buffer_printf(page, "<td class=bar><i style='width: %.1f%%'></i><b style='width: %.1f%%'></b><td>",
                99 * (microseconds - lost) / longest, 99 * lost / longest);
  buffer_html(page, json_text(kernel, "name"), TERCEL_ESCAPE_LINE);
  buffer_printf(page, "<br><small>");
  const Json *nodes = json_get(kernel, "nodes");
  JSON_EACH (node, nodes) {
    buffer_printf(page, "%s", node == nodes->items ? "" : ", ");
    buffer_html(page, node->text, TERCEL_ESCAPE_LINE);
  }
  JSON_EACH (note, json_get(kernel, "notes")) {
    buffer_printf(page, "<br><em>");
    buffer_html(page, note->text, TERCEL_ESCAPE_LINE);
    buffer_printf(page, "</em>");
  }
  buffer_printf(page, "</small>\n");
}

Failure profile_write_html(const char *path, const char *model, const Json *profile) {
  FileBuffer page = {0};
  buffer_printf(&page, "<!doctype html>\n<meta charset='utf-8'><title>tercel profile</title>\n<style>\n"
                       "body { font: 14px sans-serif; max-width: 1100px; margin: 2em auto }\n"
                       "td, th { padding: 3px 8px; text-align: left; vertical-align: top; overflow-wrap: anywhere }\n"
                       ".n { text-align: right; white-space: nowrap } .bar { min-width: 260px } small { color: #555 }\n"
                       "i, b { display: inline-block; height: 12px; background: #4878a8 } b { background: #d62728 }\n"
                       "</style>\n<h1>");
  buffer_html(&page, model, TERCEL_ESCAPE_LINE);
  buffer_printf(&page, "</h1>\n<p>%.1f us in %.0f kernels on ", json_number(profile, "microseconds"),
                json_number(profile, "kernel_count"));
  buffer_html(&page, json_text(profile, "device"), TERCEL_ESCAPE_LINE);
  buffer_printf(&page,
                ". Red is the time beyond a kernel's roofline, where the device's peak rates are known.</p>\n"
                "<table>\n<tr><th class=n>us<th class=n>of roofline<th class=n>lost us<th><th>kernel and nodes\n");
  double longest = 1e-3;
  JSON_EACH (segment, json_get(profile, "segments")) {
    JSON_EACH (kernel, json_get(segment, "kernels")) longest = fmax(longest, json_number(kernel, "microseconds"));
  }
  JSON_EACH (segment, json_get(profile, "segments")) {
    JSON_EACH (kernel, json_get(segment, "kernels")) write_row(&page, kernel, longest);
  }
  buffer_printf(&page, "</table>\n");
  return buffer_save(&page, path);
}
