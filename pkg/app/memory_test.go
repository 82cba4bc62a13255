package app

import "testing"

func TestASmallHeapGetsMoreHeadroomThanGoGivesAndALargeOneLess(t *testing.T) {
	for live, want := range map[uint64]int{0: 400, 4 << 20: 400, 10 << 20: 160, 16 << 20: 100, 32 << 20: 50, 1 << 30: 50} {
		if got := gcPercent(live); got != want {
			t.Errorf("a live heap of %d bytes gets GOGC=%d, want %d", live, got, want)
		}
	}
}
