#!/usr/bin/env bash
# Draws the README's chart from the tables in benchmarks.md: docs/chart.sh > docs/chart.svg
set -euo pipefail
awk -F' *[|] *' '
function text(x, y, more, words) { printf "<text x=\"%d\" y=\"%d\"%s>%s</text>\n", x, y, more, words }
# The first number in that column of the row whose label starts so.
function figure(label, column,    r) {
  for (r = 1; r <= rows; r++) if (index(cell[r, 1], label) == 1 && match(cell[r, column], /^[0-9.]+/))
    return substr(cell[r, column], 1, RLENGTH)
  print "benchmarks.md has no figure for: " label > "/dev/stderr"
  exit 1
}
function bar(y, name, value, most, unit, colour,    width) {
  width = 440 * value / most
  text(190, y + 12, " text-anchor=\"end\"", name)
  printf "<rect x=\"200\" y=\"%d\" width=\"%.0f\" height=\"15\" fill=\"%s\"/>\n", y, width, colour
  text(206 + width, y + 12, "", value " " unit)
}
function job(title, unit, us, ours, peer, theirs,    most, y) {
  most = ours + 0 > theirs + 0 ? ours : theirs
  y = 22 + 66 * jobs++
  text(16, y, " font-weight=\"bold\"", title)
  bar(y + 7, us, ours, most, unit, "#0b7a5b")
  bar(y + 25, peer, theirs, most, unit, "#9aa1aa")
}
/^\|/ { rows++; for (c = 2; c < NF; c++) cell[rows, c - 1] = $c }
END {
  print "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"730\" height=\"472\" font-family=\"sans-serif\" font-size=\"13\">"
  print "<rect width=\"100%\" height=\"100%\" fill=\"white\"/>"
  job("Moving a model of 8 GB to the host, with one line added (shorter is better)", "s",
    "install()", figure("`model.to(\"cpu", 3), "PyTorch", figure("`model.to(\"cpu", 2))
  job("Loading it with from_pretrained, the first time (shorter is better)", "s",
    "install()", figure("`from_pretrained", 3), "PyTorch", figure("`from_pretrained", 2))
  job("Feeding records to the GPU through a loader that Accelerate prepared", "GB/s",
    "install()", figure("The same through Accelerate", 3), "PyTorch", figure("The same through Accelerate", 2))
  job("Loading a cached checkpoint, after the first time", "GB/s",
    "load_file", figure("pinpool, `load_file", 3), "instanttensor", figure("instanttensor", 3))
  job("How long the first save of 4 GB stops training (shorter is better)", "s",
    "save_async", figure("The caller stops", 2), "async_save of PyTorch", figure("The caller stops", 3))
  job("How long each later save stops it (shorter is better)", "s",
    "save_async", figure("For a later one", 2), "async_save of PyTorch", figure("For a later one", 3))
  job("A short forward pass of a model of 8 GB in 1 GB of the GPU (shorter is better)", "s",
    "offload", figure("`offload`, by default", 2), "diffusers", figure("diffusers", 2))
  print "</svg>"
}' "$(dirname "$0")/benchmarks.md"
