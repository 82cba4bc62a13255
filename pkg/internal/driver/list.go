package driver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
)

// ErrEndlessList means that a listing was cut short, because its pages did not come to an end.
var ErrEndlessList = errors.New("does not stop paging")

// ErrUnmarkedEnd means that the driver refuses the same token each time. Some end every list so, but that cannot be told from a list
// that always breaks there. The entries so far are good, and may not be all.
var ErrUnmarkedEnd = errors.New("refuses its own last token")

// maxWalks is how often a list is begun if the driver answers Aborted to its tokens.
const maxWalks = 4

// The limits of one listing. A driver that filters its backend's pages may send many empty ones in a row.
const (
	maxIdlePages = 1000
	maxPages     = 20_000
	maxListed    = 500_000
	maxListTime  = 10 * time.Minute
)

// Published returns the node IDs that each volume is published to. If any page fails there is no result, since a part
// would look like lost attachments. Only ErrUnmarkedEnd comes with one.
func (c Client) Published(ctx context.Context, pageSize int32) (map[string][]string, error) {
	published := map[string][]string{}
	err := c.volumePages(ctx, pageSize, func(page *csi.ListVolumesResponse) int { return addPage(published, page) })
	if err != nil && !errors.Is(err, ErrUnmarkedEnd) {
		return nil, err
	}
	return published, err
}

// NodeIDsOf returns the nodes of an entry, sorted, without the empty and repeated IDs that some drivers add.
func NodeIDsOf(entry *csi.ListVolumesResponse_Entry) []string {
	nodeIDs := slices.Compact(slices.Sorted(slices.Values(entry.GetStatus().GetPublishedNodeIds())))
	return slices.DeleteFunc(nodeIDs, func(id string) bool { return id == "" })
}

// EachVolume visits the entries of ListVolumes, and keeps none. Visit reports whether it has not had that entry before.
func (c Client) EachVolume(ctx context.Context, pageSize int32, visit func(*csi.ListVolumesResponse_Entry) bool) error {
	return c.volumePages(ctx, pageSize, func(page *csi.ListVolumesResponse) int { return countNew(page.GetEntries(), visit) })
}

// EachSnapshot is the same for ListSnapshots.
func (c Client) EachSnapshot(ctx context.Context, pageSize int32, visit func(*csi.Snapshot) bool) error {
	return c.eachSnapshot(ctx, &csi.ListSnapshotsRequest{MaxEntries: pageSize}, visit)
}

// SnapshotsOf returns the IDs of a volume's snapshots. Drivers spell a source in other ways than its PV, so every entry counts.
func (c Client) SnapshotsOf(ctx context.Context, volume string, secrets map[string]string) ([]string, error) {
	ids := map[string]bool{}
	err := c.eachSnapshot(ctx, &csi.ListSnapshotsRequest{SourceVolumeId: volume, Secrets: secrets}, func(s *csi.Snapshot) bool {
		isNew := !ids[s.GetSnapshotId()]
		ids[s.GetSnapshotId()] = true
		return isNew
	})
	return slices.Sorted(maps.Keys(ids)), err
}

func (c Client) eachSnapshot(ctx context.Context, request *csi.ListSnapshotsRequest, visit func(*csi.Snapshot) bool) error {
	const name = "ListSnapshots"
	visitEntry := func(entry *csi.ListSnapshotsResponse_Entry) bool { return visit(entry.GetSnapshot()) }
	return c.readList(name, request.MaxEntries, func(token string, pageSize int32) (string, int, error) {
		request.StartingToken, request.MaxEntries = token, pageSize
		page, err := call(ctx, c, name, c.controller().ListSnapshots, request, request.Secrets, false)
		return page.GetNextToken(), countNew(page.GetEntries(), visitEntry), err
	})
}

// FindVolume returns nil if the driver has a volume.
func (c Client) FindVolume(ctx context.Context, handle string) error {
	request := &csi.ControllerGetVolumeRequest{VolumeId: handle}
	_, err := call(ctx, c, "ControllerGetVolume", c.controller().ControllerGetVolume, request, nil, false)
	return err
}

// ValidateVolume is FindVolume for a driver that looks for the volume in ValidateVolumeCapabilities, whatever it says of those.
func (c Client) ValidateVolume(ctx context.Context, handle string) error {
	request := &csi.ValidateVolumeCapabilitiesRequest{VolumeId: handle, VolumeCapabilities: []*csi.VolumeCapability{{
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
	}}}
	_, err := call(ctx, c, "ValidateVolumeCapabilities", c.controller().ValidateVolumeCapabilities, request, nil, false)
	return err
}

// SnapshotsListedFor returns the IDs in the list for one ID. Unlike FindSnapshot, it gives NotFound only if the driver does.
func (c Client) SnapshotsListedFor(ctx context.Context, id string) (listed []string, _ error) {
	reply, err := call(ctx, c, "ListSnapshots", c.controller().ListSnapshots, &csi.ListSnapshotsRequest{SnapshotId: id}, nil, false)
	for _, entry := range reply.GetEntries() {
		if found := entry.GetSnapshot().GetSnapshotId(); found != "" {
			listed = append(listed, found)
		}
	}
	return listed, err
}

func countNew[Entry any](entries []Entry, visit func(Entry) bool) (added int) {
	for _, entry := range entries {
		if visit(entry) {
			added++
		}
	}
	return added
}

func (c Client) volumePages(ctx context.Context, pageSize int32, add func(*csi.ListVolumesResponse) (added int)) error {
	const name = "ListVolumes"
	return c.readList(name, pageSize, func(token string, pageSize int32) (string, int, error) {
		request := &csi.ListVolumesRequest{MaxEntries: pageSize, StartingToken: token}
		page, err := call(ctx, c, name, c.controller().ListVolumes, request, nil, false)
		return page.GetNextToken(), add(page), err
	})
}

// readList is readPages, and begins again when the driver refuses a token, as CSI asks.
func (c Client) readList(name string, pageSize int32, read func(token string, pageSize int32) (next string, added int, err error)) error {
	var refused string
	var pagesBefore int
	for walk := 1; ; walk++ {
		var last string
		var pages int
		err := c.readPages(name, func(token string) (string, int, error) {
			next, added, err := read(token, pageSize)
			if last, pages = token, pages+1; pages <= pagesBefore {
				added = max(added, 1) // a page that is read again has nothing new, and is progress all the same
			}
			return next, added, err
		})
		switch {
		case CodeOf(err) != codes.Aborted || last == "":
			return err
		case last == refused:
			return fmt.Errorf("%s %w: %w", name, ErrUnmarkedEnd, err)
		case walk == maxWalks:
			return err
		}
		refused, pagesBefore = last, max(pagesBefore, pages)
		// With other pages, a list that merely breaks breaks at another token.
		if pageSize > 0 && pageSize < math.MaxInt32 {
			pageSize++
		}
	}
}

// readPages follows a list's tokens to its end, or to its limits. Each page has its own timeout.
func (c Client) readPages(name string, read func(token string) (next string, added int, err error)) error {
	tokens, start := map[string]bool{}, time.Now()
	var progress paging
	for token := ""; ; {
		next, added, err := read(token)
		if err != nil || next == "" {
			return err
		}
		progress.pages++
		progress.listed += added
		progress.idlePages++
		if added > 0 {
			progress.idlePages = 0
		}
		progress.tokenRepeated = tokens[next]
		progress.elapsed = time.Since(start)
		if err := progress.check(max(maxListTime, c.Timeout)); err != nil {
			return fmt.Errorf("%s %w", name, err)
		}
		token, tokens[next] = next, true
	}
}

// addPage returns how many of a page's volumes and publications were new.
func addPage(published map[string][]string, page *csi.ListVolumesResponse) (added int) {
	for _, entry := range page.GetEntries() {
		handle := entry.GetVolume().GetVolumeId()
		nodeIDs, known := published[handle]
		if !known {
			added++
		}
		for _, nodeID := range NodeIDsOf(entry) {
			if !slices.Contains(nodeIDs, nodeID) {
				nodeIDs = append(nodeIDs, nodeID)
				added++
			}
		}
		published[handle] = nodeIDs
	}
	return added
}

// paging is how far an unfinished listing has come.
type paging struct {
	pages int
	// idlePages counts the latest pages in a row that had nothing new.
	idlePages int
	// listed counts volumes and publications.
	listed        int
	tokenRepeated bool
	elapsed       time.Duration
}

// check returns why the listing must end, or nil if it may go on.
func (p paging) check(timeLimit time.Duration) error {
	switch {
	case p.tokenRepeated:
		return fmt.Errorf("%w: the driver returned the same page token twice", ErrEndlessList)
	case p.idlePages >= maxIdlePages:
		return fmt.Errorf("%w: %d pages in a row had nothing new", ErrEndlessList, p.idlePages)
	case p.listed >= maxListed:
		return fmt.Errorf("%w: there is still more after %d volumes and publications", ErrEndlessList, p.listed)
	case p.pages >= maxPages || p.elapsed >= timeLimit:
		return fmt.Errorf("%w: there is still more after %d pages and %s; raise --max-entries or --audit-page-size if the backend is that large",
			ErrEndlessList, p.pages, p.elapsed.Round(time.Second))
	}
	return nil
}
