package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

// partPrefix marks a measure as a part of the one before. The chart leaves those out.
const partPrefix = "… "

// results is the content of results.json. For every measure, less is better.
type results struct {
	Args    []string `json:"args"`
	Machine string   `json:"machine"`
	Runs    []run    `json:"runs"`
}

type run struct {
	Scenario  string         `json:"scenario"`
	Contender string         `json:"contender"`
	Repeat    int            `json:"repeat"`
	Measures  []measured     `json:"measures"`
	Requests  map[string]int `json:"requests,omitempty"`
}

type measured struct {
	Name  string  `json:"name"`
	Value float64 `json:"value"`
}

func (r run) String() string {
	var parts []string
	for _, m := range r.Measures {
		parts = append(parts, m.Name+" "+figure(m.Value))
	}
	return strings.Join(parts, "; ")
}

func newResults() *results {
	machine := fmt.Sprintf("%d cores, %s/%s, %s", runtime.NumCPU(), runtime.GOOS, runtime.GOARCH, runtime.Version())
	info, _ := os.ReadFile("/proc/cpuinfo") // The model is a nicety.
	for line := range strings.Lines(string(info)) {
		if key, model, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == "model name" {
			machine = strings.TrimSpace(model) + ", " + machine
			break
		}
	}
	return &results{Args: os.Args[1:], Machine: machine}
}

// row is one measure of one scenario, with each contender's samples.
type row struct {
	scenario, measure string
	samples           map[string][]float64
}

func (r *results) rows() (rows []row) {
	for _, run := range r.Runs {
		for _, m := range run.Measures {
			i := slices.IndexFunc(rows, func(r row) bool { return r.scenario == run.Scenario && r.measure == m.Name })
			if i < 0 {
				i, rows = len(rows), append(rows, row{run.Scenario, m.Name, map[string][]float64{}})
			}
			rows[i].samples[run.Contender] = append(rows[i].samples[run.Contender], m.Value)
		}
	}
	return rows
}

// ratio is Outrigger's median over a rival's, if both ran and the rival's is not zero.
func (r row) ratio(rival string) (float64, bool) {
	if len(r.samples[outrigger]) == 0 || len(r.samples[rival]) == 0 || quantile(r.samples[rival], 0.5) == 0 {
		return 0, false
	}
	return quantile(r.samples[outrigger], 0.5) / quantile(r.samples[rival], 0.5), true
}

func (r row) cell(contender string) string {
	samples := r.samples[contender]
	switch {
	case len(samples) == 0:
		return ""
	case slices.Min(samples) == slices.Max(samples):
		return figure(samples[0])
	}
	return fmt.Sprintf("%s (%s to %s)", figure(quantile(samples, 0.5)), figure(slices.Min(samples)), figure(slices.Max(samples)))
}

// quantile interpolates between the two nearest samples.
func quantile(samples []float64, q float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	whole, fraction := math.Modf(q * float64(len(sorted)-1))
	below := int(whole)
	return sorted[below] + fraction*(sorted[min(below+1, len(sorted)-1)]-sorted[below])
}

// figure keeps three digits, and never uses an exponent.
func figure(v float64) string {
	switch {
	case v >= 100 || v == math.Trunc(v):
		return fmt.Sprintf("%.0f", v)
	case v >= 10:
		return fmt.Sprintf("%.1f", v)
	}
	return fmt.Sprintf("%.2f", v)
}

func (r *results) markdown() string {
	rivals := slices.DeleteFunc([]string{upstreamTuned, upstreamDefault}, func(rival string) bool {
		return !slices.ContainsFunc(r.Runs, func(r run) bool { return r.Contender == rival })
	})
	var out strings.Builder
	fmt.Fprintf(&out, "Medians, with the lowest and highest run. Less is better. %s.\n\n| Scenario | Measure | Outrigger |", r.Machine)
	for _, rival := range rivals {
		fmt.Fprintf(&out, " Upstream, %s | Ratio |", rival)
	}
	out.WriteString("\n|" + strings.Repeat("---|", 3+2*len(rivals)) + "\n")
	for _, row := range r.rows() {
		fmt.Fprintf(&out, "| %s | %s | %s |", row.scenario, row.measure, row.cell(outrigger))
		for _, rival := range rivals {
			shown := ""
			if ratio, ok := row.ratio(rival); ok {
				shown = fmt.Sprintf("%.2f", ratio)
			}
			fmt.Fprintf(&out, " %s | %s |", row.cell(rival), shown)
		}
		out.WriteString("\n")
	}
	return out.String()
}

func (r *results) save(dir string) error {
	data, err := json.MarshalIndent(r, "", "  ")
	if err := errors.Join(err, os.MkdirAll(dir, 0o755)); err != nil {
		return err
	}
	for name, content := range map[string]string{"results.json": string(data) + "\n", "results.md": r.markdown(), "chart.svg": r.chart()} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644); err != nil {
			return err
		}
	}
	return nil
}
