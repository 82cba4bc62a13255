package reclaim

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
)

func inPaths(paths ...place.Path) area {
	var places []sharing.Place
	for _, path := range paths {
		places = append(places, sharing.Place{Path: path})
	}
	return areaOf(places...)
}

func TestAreasOverlap(t *testing.T) {
	withHandle := func(handle string) area { return areaOf(sharing.Place{Driver: "nfs.csi.k8s.io", Handle: handle}) }
	for name, c := range map[string]struct {
		a, b area
		want bool
	}{
		"one path":                   {inPaths("dir:nas/a"), inPaths("dir:nas/a"), true},
		"a path and one below it":    {inPaths("dir:nas/a"), inPaths("dir:nas/a/b/c"), true},
		"one of several paths":       {inPaths("dir:nas/a", "dir:nas/b"), inPaths("dir:nas/c", "dir:nas/b/d"), true},
		"neighbours, with no handle": {inPaths("dir:nas/a/b"), inPaths("dir:nas/a/bc"), false},
		"one handle":                 {withHandle("disk"), withHandle("disk"), true},
		"two spellings of a handle":  {withHandle("nas#srv#a#pvc-1#"), withHandle("nas#/srv#a#pvc-2#"), true},
		"two handles, with no path":  {withHandle("first"), withHandle("second"), false},
	} {
		if c.a.overlaps(c.b) != c.want || c.b.overlaps(c.a) != c.want {
			t.Errorf("%s: want %t both ways", name, c.want)
		}
	}
}

func TestAreasAreLockedInTheOrderOfArrival(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var locks areaLocks
		turns := make(chan string, 4)
		ask := func(ctx context.Context, who string, path place.Path) {
			go func() {
				if unlock, err := locks.lock(ctx, inPaths(path)); err == nil {
					turns <- who
					unlock()
				}
			}()
			synctest.Wait()
		}
		unlock, err := locks.lock(t.Context(), inPaths("dir:nas/a"))
		if err != nil {
			t.Fatal(err)
		}
		impatient, giveUp := context.WithCancel(t.Context())
		ask(impatient, "impatient", "dir:nas/a")
		ask(t.Context(), "above", "dir:nas")
		ask(t.Context(), "beside", "dir:nas/b")
		giveUp()
		synctest.Wait()
		turns <- "holder"
		unlock()
		got := []string{<-turns, <-turns, <-turns}
		if want := []string{"holder", "above", "beside"}; !slices.Equal(got, want) {
			t.Errorf("the turns are %q, want %q", got, want)
		}
		synctest.Wait()
		if len(locks.tickets) > 0 {
			t.Errorf("%d tickets are left", len(locks.tickets))
		}
	})
}
