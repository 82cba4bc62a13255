package restore

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/canned"
)

const (
	createClaim = "create persistentvolumeclaims"
	deleteClaim = "delete persistentvolumeclaims/data"
	patchOld    = "patch persistentvolumes/old"
	patchNew    = "patch persistentvolumes/new"
)

func expectWrites(t *testing.T, api *canned.API, want ...string) {
	t.Helper()
	if got := api.Requests(); got != strings.Join(want, ", ") {
		t.Fatalf("got the writes %q, want %q", got, want)
	}
}

func patchOf(t *testing.T, write canned.Write) (p patch) {
	t.Helper()
	if err := json.Unmarshal([]byte(write.Body), &p); err != nil {
		t.Fatal(err)
	}
	return p
}

func TestOneConditionalWriteTakesAPVOutOfTheTrashAndLeavesItRetained(t *testing.T) {
	p, api := mustPlan(t, objects{trashed("old")}, Request{})
	to := claimRef{Namespace: "shop", Name: "data"}
	expectError(t, p.reserve(t.Context()), "")
	expectWrites(t, api, patchOld)
	got := patchOf(t, api.Writes[0])
	deadline, isNamed := got.Metadata.Annotations[wellknown.AnnDeleteAt]
	if got.Metadata.ResourceVersion != "7" || !isNamed || deadline != nil || got.Spec != (volumeSpec{Policy: retains, ClaimRef: to}) {
		t.Errorf("got the patch %s", api.Writes[0].Body)
	}
}

func TestAPVThatHasChangedSinceThePlanIsNotReserved(t *testing.T) {
	renamed := with(reserved("old", ""), func(pv *volume) { pv.Spec.ClaimRef.Name = "copy" })
	for says, now := range map[string]objects{
		"too late":               {released("old")},
		"already being restored": {renamed},
		"it is bound to claim":   {bound("old", "a"), holder("a", "old")},
		"has had another claim":  {with(trashed("old"), func(pv *volume) { pv.Spec.ClaimRef.UID = "later" })},
	} {
		p, api := mustPlan(t, objects{trashed("old")}, Request{})
		api.Objects = now
		expectError(t, p.reserve(t.Context()), says)
		expectWrites(t, api)
	}
}

func TestACancelledPVHasAtLeastADayLeft(t *testing.T) {
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	for deadline, want := range map[string]string{
		"2030-01-09T00:00:00Z": "until 2030-01-09T00:00:00Z",
		"2029-01-01T00:00:00Z": "until 2030-01-02T00:00:00Z",
		"":                     "no deadline",
	} {
		if _, note := backTo(reserved("old", "deleted"), origin{Deadline: deadline}, now); !strings.Contains(note, want) {
			t.Errorf("from the deadline %q: got %q, want %q", deadline, note, want)
		}
	}
}

func TestThePolicyComesBackOnlyOnceThePVIsBoundToTheRestoresClaim(t *testing.T) {
	notYet := with(reserved("old", "a"), func(pv *volume) { pv.Status.Phase = corev1.VolumeReleased })
	for name, tc := range map[string]struct {
		pv     *volume
		now    *claim
		policy corev1.PersistentVolumeReclaimPolicy
		says   string
	}{
		"both are bound":           {reserved("old", "a"), holder("a", "old"), deletes, ""},
		"it has a reason to stay":  {annotated(reserved("old", "a"), wellknown.AnnRetained, "any"), holder("a", "old"), retains, ""},
		"the PV is still Released": {notYet, holder("a", "old"), "", ""},
		"the PV went to another":   {reserved("old", "b"), holder("a", "old"), "", "someone else"},
		"the claim is another":     {reserved("old", "a"), holder("b", "old"), "", "someone else"},
	} {
		t.Run(name, func(t *testing.T) {
			p, api := mustPlan(t, objects{trashed("old")}, Request{})
			api.Objects, p.Retained = objects{tc.pv}, tc.pv.Annotations[wellknown.AnnRetained]
			done, err := p.restorePolicy(t.Context(), holder("a", "old"), tc.now)
			expectError(t, err, tc.says)
			var got corev1.PersistentVolumeReclaimPolicy
			for _, write := range api.Writes {
				got = patchOf(t, write).Spec.Policy
			}
			if got != tc.policy || done != (tc.policy != "") {
				t.Errorf("it wrote the policy %q, and done is %t", got, done)
			}
		})
	}
}

func TestAClaimsAnnotationAloneChangesNoPolicy(t *testing.T) {
	retained := with(bound("old", "a"), func(pv *volume) { pv.Spec.PersistentVolumeReclaimPolicy = retains })
	p, api := mustPlan(t, objects{retained, restoring("a", "old")}, Request{})
	expectError(t, p.Run(t.Context()), "")
	if strings.Contains(api.Requests(), patchOld) || p.Policy != retains {
		t.Errorf("it wrote %s, and reports the policy %s", api.Requests(), p.Policy)
	}
}

// replacing plans to replace the claim with the UID "stranger", and then gives the cluster other objects.
func replacing(t *testing.T, now objects) (*Plan, *canned.API) {
	t.Helper()
	p, api := mustPlan(t, objects{trashed("old"), holder("stranger", "")}, Request{Replace: true})
	api.Objects = append(now, class(nil))
	return p, api
}

func TestEachStepOfAReplacementGoesByWhoHasTheName(t *testing.T) {
	for name, tc := range map[string]struct {
		now    objects
		holder *claim
		writes []string
		done   bool
		says   string
	}{
		"the stranger goes after its volume is safe": {
			objects{reserved("old", ""), bound("new", "stranger")}, holder("stranger", "new"), []string{patchNew, deleteClaim}, false, "",
		},
		"also if it does not name that volume yet": {
			objects{reserved("old", ""), bound("new", "stranger")}, holder("stranger", ""), []string{patchNew, deleteClaim}, false, "",
		},
		"a stranger without a volume": {
			objects{reserved("old", ""), bound("new", "another")}, holder("stranger", ""), []string{deleteClaim}, false, "",
		},
		"nobody has the name":          {objects{reserved("old", "")}, nil, []string{createClaim}, false, ""},
		"a new claim awaits the PV":    {objects{reserved("old", "")}, holder("a", ""), nil, false, ""},
		"a new claim has the PV":       {objects{reserved("old", "a")}, holder("a", "old"), nil, true, ""},
		"it has the PV, and is going":  {objects{reserved("old", "a")}, terminating(holder("a", "old")), nil, false, ""},
		"it had the PV, and is gone":   {objects{reserved("old", "a")}, nil, []string{patchOld}, false, ""},
		"a new claim has another PV":   {objects{reserved("old", "")}, holder("a", "new"), nil, false, "has got pv/new instead"},
		"the PV is no longer reserved": {objects{kept("old")}, holder("stranger", ""), nil, false, "someone else"},
	} {
		t.Run(name, func(t *testing.T) {
			p, api := replacing(t, tc.now)
			done, err := p.advance(t.Context(), tc.holder, 1)
			expectError(t, err, tc.says)
			expectWrites(t, api, tc.writes...)
			if done != tc.done {
				t.Errorf("done is %t", done)
			}
		})
	}
}

func TestAReplacedClaimStaysIfItsVolumeCannotBeRetained(t *testing.T) {
	p, api := replacing(t, objects{reserved("old", ""), bound("new", "stranger")})
	api.Fails = map[string]int{"patch persistentvolumes": http.StatusForbidden}
	_, err := p.advance(t.Context(), holder("stranger", "new"), 1)
	expectError(t, err, "updating pv/new")
	expectWrites(t, api, patchNew)
}

func TestAReplacedClaimsVolumeIsRetainedForAReasonThatWarnsOfSharing(t *testing.T) {
	const maybeShared = wellknown.RetainedMaybeShared
	for name, tc := range map[string]struct {
		pv         *volume
		parameters texts
		want       string
	}{
		"a plain disk":                 {bound("new", "stranger"), nil, wellknown.RetainedByAdministrator},
		"its class has a sign":         {bound("new", "stranger"), texts{"reuseAccessPoint": "true"}, maybeShared},
		"it was known to share before": {annotated(bound("new", "stranger"), wellknown.AnnRetained, maybeShared), nil, maybeShared},
	} {
		t.Run(name, func(t *testing.T) {
			p, api := replacing(t, objects{tc.pv, class(tc.parameters)})
			expectError(t, p.displace(t.Context(), holder("stranger", "new")), "")
			expectWrites(t, api, patchNew, deleteClaim)
			if got := patchOf(t, api.Writes[0]); got.Spec.Policy != retains || *got.Metadata.Annotations[wellknown.AnnRetained] != tc.want {
				t.Errorf("got the patch %s, want Retain for the reason %s", api.Writes[0].Body, tc.want)
			}
			if body := api.Writes[1].Body; !strings.Contains(body, `"preconditions":{"uid":"stranger","resourceVersion":"9"}`) {
				t.Errorf("the claim is deleted even if it has changed: %s", body)
			}
		})
	}
}
