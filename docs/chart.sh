#!/usr/bin/env bash
# Draws the README's chart from the first table in benchmarks.md: docs/chart.sh > docs/chart.svg
set -euo pipefail
awk -F' *[|] *' '
function number(cell) { gsub(/,/, "", cell); return cell + 0 }
function x(ns) { return 190 + 100 * log(ns) / log(10) }
function text(at, y, anchor, words) {
  printf "<text x=\"%d\" y=\"%d\" text-anchor=\"%s\">%s</text>\n", at, y, anchor, words
}
/^\| Workload/ { for (c = 3; c <= 6; c++) name[c] = $c; on = 1; getline; next }
on && !/^\|/ { exit }
on { gsub(/`/, "", $2); label[++rows] = $2; for (c = 3; c <= 6; c++) cell[rows, c] = $c }
END {
  series = split("3 4 6", column, " "); split("#0b7a5b #d9772b #7d8590", colour, " ")
  bottom = 62 + 56 * rows
  printf "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"760\" height=\"%d\"", bottom + 28
  print " font-family=\"sans-serif\" font-size=\"12\">\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>"
  text(190, 20, "start", "Nanoseconds for a lease and its drop, on a log scale. Shorter is faster.")
  for (ns = 1; ns <= 100000; ns *= 10) {
    printf "<path d=\"M%.0f 54V%d\" stroke=\"#dddddd\"/>\n", x(ns), bottom
    text(x(ns), bottom + 16, "middle", ns)
  }
  for (s = 1; s <= series; s++) {
    printf "<rect x=\"%d\" y=\"32\" width=\"12\" height=\"12\" fill=\"%s\"/>\n", 50 + 140 * s, colour[s]
    text(68 + 140 * s, 42, "start", name[column[s]])
    for (r = 1; r <= rows; r++) {
      y = 56 * r + 15 * s - 9; value = cell[r, column[s]]; sub(/ .*/, "", value)
      printf "<rect x=\"190\" y=\"%d\" width=\"%.0f\" height=\"13\" fill=\"%s\"/>\n", y, x(number(value)) - 190, colour[s]
      text(x(number(value)) + 6, y + 11, "start", value)
      if (s == 2) text(180, y + 11, "end", label[r])
    }
  }
  print "</svg>"
}' "$(dirname "$0")/benchmarks.md"
