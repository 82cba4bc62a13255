package main

import (
	"encoding/xml"
	"strings"
	"testing"
)

func TestTheTableAndTheChartCompareMedians(t *testing.T) {
	r := &results{}
	for contender, times := range map[string][]float64{outrigger: {30, 2, 4}, upstreamTuned: {6, 10}} {
		for _, time := range times {
			r.Runs = append(r.Runs, run{Scenario: "burst", Contender: contender, Measures: []measured{{"a<b", time}}})
		}
	}
	if want := "| burst | a<b | 4 (2 to 30) | 8 (6 to 10) | 0.50 |\n"; !strings.HasSuffix(r.markdown(), want) {
		t.Errorf("got\n%s\nwant it to end in\n%s", r.markdown(), want)
	}
	var chart struct {
		Bars []struct {
			Width string `xml:"width,attr"`
		} `xml:"rect"`
	}
	if err := xml.Unmarshal([]byte(r.chart()), &chart); err != nil {
		t.Fatal(err)
	}
	if bars := chart.Bars; len(bars) != 3 || bars[1].Width != "150.0" || bars[2].Width != "300.0" {
		t.Errorf("got the rectangles %v, want the background and a bar half as long as the other", bars)
	}
}

func TestASmallRunYieldsEveryMeasure(t *testing.T) {
	const flags = "-scenarios=burst,all-burst,full-footprint -contenders=outrigger -repeats=1 " +
		"-volumes=5 -snapshotted=5 -seeded=10 -nodes=3 -hold=0s"
	r, err := measure(t.Context(), parseFlags(strings.Fields(flags)))
	if err != nil || len(r.Runs) != 3 {
		t.Fatalf("got %v and %v, want two bursts and a footprint", r.Runs, err)
	}
	calls := map[string]float64{"burst": 4, "all-burst": 7}
	for _, row := range r.rows() {
		if value := row.samples[outrigger][0]; value <= 0 || row.measure == "driver calls per volume" && value != calls[row.scenario] {
			t.Errorf("%s: %s is %v", row.scenario, row.measure, value)
		}
	}
}
