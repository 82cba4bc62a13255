package report

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

func TestAMessageHasTheCauseTheAdviceAndTheNextTry(t *testing.T) {
	failed := func(code codes.Code) error {
		return new(call.Call).Failure(&driver.Error{Call: "CreateVolume", Code: code, Message: "100%s\n\x1b[2Jfull."})
	}
	const next = " Next try in 4s, at 00:00:04 UTC."
	for _, tc := range []struct {
		err     error
		failure bool
		want    string
	}{
		{failed(codes.ResourceExhausted), true,
			"CreateVolume failed with ResourceExhausted: 100%s [2Jfull. Free some capacity or raise the limit in the backend." + next},
		{failed(codes.Aborted), false, "The driver is still working: CreateVolume failed with Aborted: 100%s [2Jfull. " +
			"If this does not end, check the driver's log and the content's handle: " +
			"some drivers also answer so for a bad parameter, a quota or a refused permission." + next},
		{fmt.Errorf("on node a: %w", queue.Retry(errors.New("no")).WithHint("say yes")), true, "On node a: no. Say yes." + next},
		{errors.New("csi-outrigger.io/zones is empty"), true, "csi-outrigger.io/zones is empty." + next},
		{queue.Wait(errors.New("still attached")), false, "Still attached."},
		{apierrors.NewConflict(corev1.Resource("pv"), "a", errors.New("edited")), false, `Operation cannot be fulfilled on pv "a": edited.` +
			next},
	} {
		synctest.Test(t, func(t *testing.T) {
			if got := Message(tc.err, 4*time.Second); got != tc.want || queue.IsFailure(tc.err) != tc.failure {
				t.Errorf("got %q (failure: %t)\nwant %q", got, queue.IsFailure(tc.err), tc.want)
			}
		})
	}
}

func TestTheLongestMessageFitsAnEventWithItsNextTry(t *testing.T) {
	long := strings.Repeat("é", 5000)
	got := Message(queue.Retry(fmt.Errorf("%s", long)).WithHint(long), 5*time.Minute)
	if len(got) > 1024 ||
		!strings.HasSuffix(got, " UTC.") {
		t.Errorf("%d bytes, ending %q", len(got), got[len(got)-20:])
	}
}

func TestCleanTextIsOneShortValidLine(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pieces := []string{"a", "é", "世", "😀", " ", "\n", "\r", "\x00", "\x1b", "\xff", "\u202e", "\u2028"}
	for range 2000 {
		var text strings.Builder
		for range random.IntN(40) {
			text.WriteString(pieces[random.IntN(len(pieces))])
		}
		limit := 4 + random.IntN(40)
		got := Clean(text.String(), limit)
		if len(got) > limit || !utf8.ValidString(got) ||
			strings.ContainsFunc(got, func(r rune) bool { return !unicode.IsPrint(r) }) {
			t.Fatalf("Clean(%q, %d) = %q", text.String(), limit, got)
		}
	}
}

func TestARoleChangesOnlyItsOwnLineOfTheStatus(t *testing.T) {
	for _, tc := range []struct{ message, text, want string }{
		{"", "a", "mine: a"},
		{"mine: a", "", ""},
		{"someone's note", "", "someone's note"},
		{"someone's note", "a", "someone's note\nmine: a"},
		{"mine: a\nother: b", "c", "mine: c\nother: b"},
		{"other: mine: b\nmine: a", "", "other: mine: b"},
	} {
		if got := compose(tc.message, "mine: ", tc.text); got != tc.want {
			t.Errorf("compose(%q, %q) = %q, want %q", tc.message, tc.text, got, tc.want)
		}
	}
}
