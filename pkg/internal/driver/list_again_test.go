package driver

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"testing"

	"google.golang.org/grpc/codes"
)

func TestAListIsBegunAgainWhenItsTokenIsRefused(t *testing.T) {
	const entries = 10
	for name, tc := range map[string]struct {
		// refuses is given the walk, and the entry that the token points at.
		refuses     func(walk, start int) bool
		marksItsEnd bool
		want        string
	}{
		"a token past the end":      {func(_, start int) bool { return start >= entries }, false, "unmarked after 2"},
		"another list came between": {func(walk, start int) bool { return walk == 1 && start > 0 }, true, "whole after 2"},
		"the first page":            {func(int, int) bool { return true }, true, "failed after 1"},
		"every second page":         {func(_, start int) bool { return start > 0 }, true, "failed after 4"},
	} {
		walks := 0
		err := Client{}.readList("List", 1, func(token string, pageSize int32) (string, int, error) {
			start, _ := strconv.Atoi(cmp.Or(token, "0"))
			if start == 0 {
				walks++
			}
			if tc.refuses(walks, start) {
				return "", 0, &Error{Code: codes.Aborted}
			}
			if end := min(start+int(pageSize), entries); end < entries || !tc.marksItsEnd {
				return strconv.Itoa(end), end - start, nil
			}
			return "", entries - start, nil
		})
		got := "failed"
		if err == nil {
			got = "whole"
		} else if errors.Is(err, ErrUnmarkedEnd) {
			got = "unmarked"
		}
		if got = fmt.Sprint(got, " after ", walks); got != tc.want {
			t.Errorf("%s: got %s, want %s", name, got, tc.want)
		}
	}
}
