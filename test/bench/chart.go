package main

import (
	"fmt"
	"html"
	"strings"
)

// chart draws a pair of bars for each measure that Outrigger and its rival both have.
// Each pair has its own scale, since the units differ.
func (r *results) chart() string {
	const (
		width, left, longest = 780, 330, 300.0
		top, step            = 44, 36
		ours, theirs         = "#0b7285", "#adb5bd"
	)
	var body strings.Builder
	y := top
	for _, row := range r.rows() {
		rival := scenarios()[row.scenario].rival
		ratio, ok := row.ratio(rival)
		if !ok || strings.HasPrefix(row.measure, partPrefix) {
			continue
		}
		fmt.Fprintf(&body, "<text x='%d' y='%d' text-anchor='end'>%s</text>\n", left-10, y+17, html.EscapeString(row.scenario+": "+row.measure))
		own, other := quantile(row.samples[outrigger], 0.5), quantile(row.samples[rival], 0.5)
		bar := func(y int, value float64, colour, note string) {
			length := longest * value / max(own, other)
			fmt.Fprintf(&body, "<rect x='%d' y='%d' width='%.1f' height='12' fill='%s'/><text x='%.1f' y='%d' font-size='11'>%s %s</text>\n",
				left, y, length, colour, left+length+6, y+10, figure(value), note)
		}
		bar(y, own, ours, fmt.Sprintf("(%.2f×)", ratio))
		bar(y+14, other, theirs, "("+rival+")")
		y += step
	}
	title := fmt.Sprintf("<tspan fill='%s'>■</tspan> Outrigger <tspan fill='%s'>■</tspan> Upstream. Medians; shorter is better.", ours, theirs)
	if y == top {
		title = "Set PEER_BIN to compare Outrigger with upstream."
	}
	return fmt.Sprintf(`<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' font-family='sans-serif' font-size='13' fill='#212529'>
<rect width='100%%' height='100%%' fill='white'/>
<text x='%d' y='24'>%s</text>
%s</svg>
`, width, y+8, left, title, &body)
}
