package app

import (
	"context"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// headroom is how much garbage may gather between two collections.
const headroom = 16 << 20

// gcPercent is the GOGC for a live heap. Go's own 100 collects a small heap too often. It
// also doubles a large one, which is mostly encoded objects and so is cheap to collect.
func gcPercent(live uint64) int {
	const lowest, highest = 50, 400
	return int(min(max(100*headroom/max(live, 1), lowest), highest))
}

// paceCollector applies gcPercent after each collection, unless GOGC is set.
func paceCollector() {
	if os.Getenv("GOGC") != "" {
		return
	}
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(gcPercent(live[0].Value.Uint64()))
	// The next collection finds this unreachable. A smaller object could share its memory with a live one.
	runtime.AddCleanup(new([32]byte), func(again func()) { again() }, paceCollector)
}

// releaseMemory hands free memory back to the system in the first quiet half minute after
// much work. Go alone would keep its headroom for another burst. Work is measured in bytes allocated.
func releaseMemory(ctx context.Context) {
	const quiet, much = 4 << 20, 32 << 20
	allocated := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	var last, released uint64
	syncx.Every(ctx, 30*time.Second, func() {
		metrics.Read(allocated)
		now := allocated[0].Value.Uint64()
		if now-last < quiet && now-released > much {
			runtime.GC() // pooled buffers outlive one collection
			debug.FreeOSMemory()
			released = now
		}
		last = now
	})
}
