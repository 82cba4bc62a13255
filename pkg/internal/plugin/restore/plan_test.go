package restore

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func TestAPVsStageFollowsFromItsMarksAndItsClaim(t *testing.T) {
	delayed := func(pv *volume) *volume { return annotated(pv, wellknown.AnnDeleteAfter, "1h") }
	deadlinePassed := func(pv *volume) { pv.Spec.PersistentVolumeReclaimPolicy = deletes }
	for name, tc := range map[string]struct {
		pv     *volume
		holder *claim
		want   stage
	}{
		"in use":                               {delayed(bound("old", "a")), holder("a", "old"), stageOther},
		"its claim is going, with a period":    {delayed(bound("old", "a")), terminating(holder("a", "old")), stageEndangered},
		"deleted while in use":                 {terminating(bound("old", "a")), holder("a", "old"), stageEndangered},
		"released, with a period":              {delayed(released("old")), nil, stageArriving},
		"a new claim has the name":             {delayed(released("old")), holder("new", ""), stageArriving},
		"released, without a period":           {released("old"), nil, stageDue},
		"in the trash":                         {trashed("old"), holder("new", "other"), stageTrashed},
		"out of the trash at its deadline":     {with(delayed(trashed("old")), deadlinePassed), nil, stageDue},
		"just adopted":                         {with(kept("old"), func(pv *volume) { pv.Status.Phase = corev1.VolumePending }), nil, stageKept},
		"retained":                             {kept("old"), nil, stageKept},
		"a backup's copy of one in the trash":  {annotated(trashed("old"), wellknown.AnnMarkedFor, "other/deleted"), nil, stageKept},
		"given to a restore's claim":           {bound("old", "a"), restoring("a", "old"), stageUnfinished},
		"reserved for the name by a restore":   {reserved("old", ""), nil, stageUnfinished},
		"a restore's claim is for another PV":  {kept("old"), restoring("a", "other"), stageKept},
		"free for any claim, with no claimRef": {with(kept("old"), func(pv *volume) { pv.Spec.ClaimRef = nil }), nil, stageOther},
	} {
		if got := stageOf(tc.pv, tc.holder, class(nil)); got != tc.want {
			t.Errorf("%s: got stage %d, want %d", name, got, tc.want)
		}
	}
}

func TestARestoreIsRefusedBeforeAnyWrite(t *testing.T) {
	sameStorage := with(bound("new", "a"), func(pv *volume) { pv.Spec.CSI.VolumeHandle = "old" })
	failed := with(kept("old"), func(pv *volume) { pv.Status.Phase = corev1.VolumeFailed })
	leaving := terminating(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "other"}})
	for name, tc := range map[string]struct {
		objects objects
		req     Request
		says    string
	}{
		"there is no such PV":            {nil, Request{}, "does not exist"},
		"it is in use":                   {objects{bound("old", "a"), holder("a", "old")}, Request{}, "it is bound to claim shop/data"},
		"it has failed":                  {objects{failed}, Request{}, "it is Failed, with policy Retain"},
		"its claim is still going":       {objects{bound("old", "a"), terminating(holder("a", "old"))}, Request{Name: "copy"}, "still has claim"},
		"there is nothing to cancel":     {objects{trashed("old")}, Request{Cancel: true}, "nothing to cancel"},
		"it has no claimRef":             {objects{with(kept("old"), func(pv *volume) { pv.Spec.ClaimRef = nil })}, Request{}, "no claim"},
		"the namespace is gone":          {objects{trashed("old")}, Request{Namespace: "gone"}, "namespace gone is gone"},
		"the namespace is going":         {objects{trashed("old"), leaving}, Request{Namespace: "other"}, "gone or going"},
		"the name is taken":              {objects{trashed("old"), holder("a", "new")}, Request{}, "swap it out with --replace"},
		"it is taken, with that storage": {objects{trashed("old"), holder("a", "new"), sameStorage}, Request{}, "no earlier data"},
		"another name is under way":      {objects{reserved("old", "")}, Request{Name: "copy"}, "already being restored"},
	} {
		t.Run(name, func(t *testing.T) {
			c, api := clusterOf(tc.objects)
			tc.req.Volume = "old"
			_, err := c.Plan(t.Context(), tc.req)
			expectError(t, err, tc.says)
			if len(api.Writes) > 0 {
				t.Errorf("it wrote %s", api.Requests())
			}
		})
	}
}

func TestThePolicyBecomesDeleteOnlyIfThePVWasLeavingAndCanEraseNoOtherData(t *testing.T) {
	const byAdministrator, maybeShared = wellknown.RetainedByAdministrator, wellknown.RetainedMaybeShared
	signs, keptOne := texts{"reuseAccessPoint": "true"}, annotated(kept("old"), wellknown.AnnRetained, wellknown.RetainedMaybeUsed)
	for name, tc := range map[string]struct {
		objects  objects
		as       string
		retained string
	}{
		"from the trash":                     {objects{trashed("old")}, "", ""},
		"from the trash, under another name": {objects{trashed("old")}, "copy", ""},
		"retained by hand":                   {objects{kept("old")}, "", byAdministrator},
		"retained for a reason":              {objects{keptOne}, "", wellknown.RetainedMaybeUsed},
		"superseded by a PV that exists":     {objects{supersededBy("old", "new"), bound("new", "a")}, "", ""},
		"superseded by one that was removed": {objects{supersededBy("old", "new,gone"), bound("new", "a")}, "", maybeShared},
		"superseded by more than it names":   {objects{supersededBy("old", sharing.Others)}, "", maybeShared},
		"superseded, with its names removed": {objects{supersededBy("old", "")}, "", byAdministrator},
		"a sign of sharing, and its name":    {objects{trashed("old"), class(signs)}, "", ""},
		"a sign of sharing, and another":     {objects{trashed("old"), class(signs)}, "copy", maybeShared},
	} {
		t.Run(name, func(t *testing.T) {
			p, _ := mustPlan(t, tc.objects, Request{Name: tc.as})
			if p.Retained != tc.retained || (p.Policy == deletes) != (tc.retained == "") {
				t.Errorf("got the policy %s for the reason %q, want the reason %q", p.Policy, p.Retained, tc.retained)
			}
		})
	}
}

func TestAPathThatOnlyTheOldNameTellsIsWrittenBeforeThatNameGoes(t *testing.T) {
	byClaim := texts{"subDir": "${pvc.metadata.name}"}
	for as, want := range map[string]string{"": "", "copy": "dir:/data"} {
		p, _ := mustPlan(t, objects{trashed("old"), class(byClaim)}, Request{Name: as})
		var got string
		if path := p.annotations()[wellknown.AnnPlace]; path != nil {
			got = *path
		}
		if got != want {
			t.Errorf("as %q: got the path %q, want %q", as, got, want)
		}
	}
}

func TestTheNewClaimIsTheOldOneAsFarAsItCanBind(t *testing.T) {
	copied := func(edit func(*claim)) *volume {
		old := with(holder("deleted", "old"), edit)
		return annotated(trashed("old"), wellknown.AnnClaim, translate.EncodeClaim(old))
	}
	asking := func(size string) func(*claim) {
		return func(c *claim) {
			c.Labels, c.Spec.AccessModes = texts{"app": "db"}, []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
			c.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
		}
	}
	owned := func(c *claim) { c.OwnerReferences = []metav1.OwnerReference{{Name: "alive"}, {Name: "gone"}} }
	ofAnother := func(c *claim) { c.UID, c.Labels = "earlier", texts{"app": "db"} }
	const modes = "[ReadWriteOnce ReadOnlyMany]"
	for name, tc := range map[string]struct {
		pv    *volume
		req   Request
		want  string
		notes int
	}{
		"without a copy":              {trashed("old"), Request{}, "shop/data 2Gi " + modes + " map[] []", 1},
		"with another claim's copy":   {copied(ofAnother), Request{}, "shop/data 2Gi " + modes + " map[] []", 1},
		"a request below the size":    {copied(asking("1Gi")), Request{}, "shop/data 1Gi [ReadWriteOnce] map[app:db] []", 0},
		"an expansion that never was": {copied(asking("5Gi")), Request{}, "shop/data 2Gi [ReadWriteOnce] map[app:db] []", 0},
		"an owner is gone":            {copied(owned), Request{}, "shop/data 2Gi " + modes + " map[] [alive]", 1},
		"another name has no owners":  {copied(owned), Request{Name: "copy"}, "shop/copy 2Gi " + modes + " map[] []", 2},
		"nor has another namespace":   {copied(owned), Request{Namespace: "other"}, "other/data 2Gi " + modes + " map[] []", 2},
	} {
		t.Run(name, func(t *testing.T) {
			p, _ := mustPlan(t, objects{tc.pv}, tc.req)
			c, owners := p.want, []string{}
			for _, owner := range c.OwnerReferences {
				owners = append(owners, owner.Name)
			}
			got := fmt.Sprintf("%s/%s %s %v %v %v", c.Namespace, c.Name, c.Spec.Resources.Requests.Storage(), c.Spec.AccessModes, c.Labels, owners)
			if got != tc.want || c.Spec.VolumeName != "old" || len(p.Notes) != tc.notes {
				t.Errorf("got %q for pv/%s with the notes %q, want %q", got, c.Spec.VolumeName, p.Notes, tc.want)
			}
		})
	}
}

func TestOnlyAStrangersClaimIsReplaced(t *testing.T) {
	pod := func(name string, v corev1.VolumeSource) *corev1.Pod {
		return &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name},
			Spec:       corev1.PodSpec{Volumes: []corev1.Volume{{Name: "v", VolumeSource: v}}},
		}
	}
	using := func(name string) corev1.VolumeSource {
		return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
	}
	inUse := objects{trashed("old"), holder("a", "new"), pod("db", using("data")), pod("web", using("logs"))}
	for name, tc := range map[string]struct {
		objects        objects
		replaces, pods string
	}{
		"nobody has the name yet":     {objects{trashed("old")}, "", "[]"},
		"a claim in use":              {inUse, "a", "[db]"},
		"what a killed run has left":  {objects{trashed("old"), restoring("a", "old")}, "", "[]"},
		"the claim that has got it":   {objects{reserved("old", "a"), holder("a", "old")}, "", "[]"},
		"one from before a first run": {objects{reserved("old", ""), holder("a", "new")}, "a", "[]"},
	} {
		t.Run(name, func(t *testing.T) {
			p, _ := mustPlan(t, tc.objects, Request{Replace: true})
			var got Replaced
			if p.Replaces != nil {
				got = *p.Replaces
			}
			if string(got.uid) != tc.replaces || fmt.Sprint(got.Pods) != tc.pods {
				t.Errorf("it replaces %+v", got)
			}
		})
	}
}

func TestAClaimsNameMeansOneVolumeOrNone(t *testing.T) {
	renamed := with(reserved("b", ""), func(pv *volume) { pv.Spec.ClaimRef.Name = "copy" })
	elsewhere := with(trashed("b"), func(pv *volume) { pv.Spec.ClaimRef.Namespace = "other" })
	for name, tc := range map[string]struct {
		objects        objects
		as, want, says string
	}{
		"one in the trash":                 {objects{trashed("a"), kept("b"), bound("c", "c"), holder("c", "c")}, "", "a", ""},
		"one in each of two namespaces":    {objects{trashed("a"), elsewhere}, "", "a", ""},
		"two in the trash":                 {objects{trashed("a"), trashed("b")}, "", "", "has had 2 volumes"},
		"one there, one on its way":        {objects{trashed("a"), annotated(released("b"), wellknown.AnnDeleteAfter, "1h")}, "", "", "had 2"},
		"an unfinished restore":            {objects{kept("a"), reserved("b", "")}, "", "b", ""},
		"that, and one in the trash":       {objects{trashed("a"), reserved("b", "")}, "", "", "has had 2 volumes"},
		"that, and one about to go":        {objects{bound("a", "c"), terminating(holder("c", "a")), reserved("b", "")}, "", "", "had 2"},
		"one from an unknown name":         {objects{renamed}, "copy", "", "restore pv/b"},
		"one put aside has to be named":    {objects{annotated(kept("a"), wellknown.AnnRetained, "any")}, "", "", "these are retained"},
		"unless its class retains":         {objects{kept("a")}, "", "a", ""},
		"there is no PV":                   {nil, "", "", "is gone too"},
		"it is restored already":           {objects{bound("a", "c"), restored("c", "a"), kept("b")}, "", "", "is bound to pv/a"},
		"its only volume is being deleted": {objects{released("a")}, "", "a", ""},
	} {
		t.Run(name, func(t *testing.T) {
			c, _ := clusterOf(tc.objects)
			got, err := c.VolumeOf(t.Context(), "shop", "data", Request{Name: tc.as})
			expectError(t, err, tc.says)
			if got != tc.want {
				t.Errorf("got pv/%s, want pv/%s", got, tc.want)
			}
		})
	}
}

func TestANamespacesRestoreLeavesRestoredClaimsAloneAndGoesOnPastADoubt(t *testing.T) {
	of := func(claimName string, pv *volume) *volume {
		return with(pv, func(pv *volume) { pv.Spec.ClaimRef.Name = claimName })
	}
	c, _ := clusterOf(objects{
		restored("c", "back"), bound("back", "c"), trashed("swapped-out"),
		of("doubtful", trashed("first")), of("doubtful", trashed("second")),
		of("logs", trashed("wanted")), of("cache", annotated(kept("retained"), wellknown.AnnRetained, "any")),
	})
	plans, err := c.PlanNamespace(t.Context(), "shop", Request{Replace: true})
	expectError(t, err, "pvc/doubtful in shop has had 2 volumes")
	var got []string
	for _, p := range plans {
		got = append(got, p.Volume)
	}
	if !slices.Equal(got, []string{"wanted"}) {
		t.Errorf("it plans to restore %v", got)
	}
}
