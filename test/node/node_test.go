//go:build node

package node

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

func TestOnARealNode(t *testing.T) {
	cluster, err := harness.Start(t.Context(), harness.Options{Workloads: true})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(cluster.Stop)
	images := builder{cluster.Scenario(t, harness.Setup{ID: "setup", Quiet: true})}
	images.buildImages()
	startNode(images.s, releasedImage, images.save(pauseImage), images.save(busyboxImage), images.save(driverImage))

	t.Run("the Dockerfile's image is one static binary and not root", func(t *testing.T) { checkImage(t, images, releasedImage) })
	t.Run("a StatefulSet keeps its data through a new pod and a killed leader", func(t *testing.T) {
		statefulSet(newRelease(t, cluster, "stateful", true))
	})
	t.Run("a DaemonSet that is not root provisions for its node", func(t *testing.T) {
		nodeLocal(newRelease(t, cluster, "nodelocal", false))
	})
	t.Run("a recycled volume is empty for its next claim", func(t *testing.T) {
		recycling(newRelease(t, cluster, "recycling", true))
	})
	t.Run("the kubelet finishes an expansion", func(t *testing.T) { expansion(newRelease(t, cluster, "expansion", true)) })
	t.Run("the kubelet restarts a driver that hangs", func(t *testing.T) { hungDriver(newRelease(t, cluster, "hung", true)) })
}

func checkImage(t *testing.T, images builder, archive string) {
	if user := images.buildah("inspect", "--type=image", "--format={{.OCIv1.Config.User}}", dockerfileImage); user != "65532:65532" {
		t.Errorf("the image's user is %q", user)
	}
	root := images.buildah("mount", images.buildah("from", images.policy(), "--pull-never", dockerfileImage))
	binary := filepath.Join(root, "outrigger")
	if files, err := filepath.Glob(root + "/*"); err != nil || !slices.Equal(files, []string{binary}) {
		t.Errorf("the image holds %q (%v)", files, err)
	}
	if err := checkStatic(binary); err != nil {
		t.Error(err)
	}
	if out, err := exec.Command(binary, "--version").CombinedOutput(); err != nil || !strings.Contains(string(out), sidecarTag) {
		t.Errorf("--version printed %q (%v), want %s", out, err, sidecarTag)
	}
	for what, path := range map[string]string{"binary": binary, "compressed image": archive} {
		info, err := os.Stat(path)
		if err != nil {
			t.Fatal(err)
		}
		t.Logf("the %s has %.1f MiB", what, float64(info.Size())/(1<<20))
	}
}

func (r release) class() *storagev1.StorageClass {
	return &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: r.Namespace}}
}

func (r release) lease(role string) *coordinationv1.Lease {
	return &coordinationv1.Lease{ObjectMeta: r.Meta(wellknown.LeaseName(role, r.DriverName))}
}

func statefulSet(r release) {
	// Two replicas on one node's network cannot both have the port. So one proves
	// the probes, and an upgrade then gives two without it.
	r.apply(1, "replicas: 1")

	labels := map[string]string{"app": "db"}
	set := &appsv1.StatefulSet{ObjectMeta: r.Meta("db"), Spec: appsv1.StatefulSetSpec{
		Replicas: new(int32(2)), PodManagementPolicy: appsv1.ParallelPodManagement, Selector: &metav1.LabelSelector{MatchLabels: labels},
		Template: corev1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: labels},
			Spec:       shell(`[ -f /data/author ] || echo "$UID" > /data/author; cat /data/author; sleep 86400`),
		},
		VolumeClaimTemplates: []corev1.PersistentVolumeClaim{*r.NewClaim("data", r.class())},
	}}
	r.Create(set)
	first, firstAuthor := r.author("db-0", nil)
	second, secondAuthor := r.author("db-1", nil)
	if firstAuthor != string(first.UID) || secondAuthor != string(second.UID) {
		r.T.Fatalf("the pods %s and %s found data of %s and %s", first.UID, second.UID, firstAuthor, secondAuthor)
	}
	r.expectQuiet()

	replicas := r.apply(2, "http: {enabled: false}")
	r.Delete(first)
	if _, author := r.author("db-0", first); author != firstAuthor {
		r.T.Fatalf("the new pod read %q, but the old one wrote %q", author, firstAuthor)
	}
	r.expectQuiet()

	r.killLeader(replicas)
	r.Patch(set, `{"spec": {"replicas": 3}}`)
	r.author("db-2", nil)
	r.WaitVolumes(3)

	r.Delete(set)
	r.Kubectl("delete", "pvc", "--all", "--wait=false")
	r.ExpectClean()
	r.ExpectNoWarnings()
	r.uninstall("configmap/"+wellknown.JournalName(r.DriverName, ""), "configmap/"+wellknown.AttacherJournalName(r.DriverName, ""),
		"lease/"+r.lease(wellknown.RoleProvisioner).Name, "lease/"+r.lease(wellknown.RoleAttacher).Name,
		"lease/"+r.lease(wellknown.RoleResizer).Name, "lease/"+r.lease(wellknown.RoleSnapshotter).Name)
}

// author waits for a pod of that name, other than old, to print who first wrote to its volume.
func (r release) author(name string, old *corev1.Pod) (pod *corev1.Pod, author string) {
	r.T.Helper()
	pod = &corev1.Pod{ObjectMeta: r.Meta(name)}
	r.WaitFor(pod, "to read its volume", func() bool {
		author = strings.TrimSpace(containerLog(r.Scenario, pod, "app"))
		return author != "" && (old == nil || pod.UID != old.UID)
	})
	return pod, author
}

// killLeader sends SIGKILL to the one sidecar that works, and waits for another to hold its Lease.
func (r release) killLeader(replicas []corev1.Pod) {
	var leaders []corev1.Pod
	r.Until("a replica to lead", func() bool {
		leaders = slices.DeleteFunc(slices.Clone(replicas), func(pod corev1.Pod) bool { return !strings.Contains(r.log(&pod), "Role started") })
		return len(leaders) > 0
	})
	if len(leaders) > 1 {
		r.T.Fatalf("both replicas work, perhaps because they share a host name")
	}
	lease := r.lease(wellknown.RoleProvisioner)
	r.WaitExists(lease)
	killed := *lease.Spec.HolderIdentity
	r.signal(&leaders[0], "outrigger", "SIGKILL")
	r.WaitFor(lease, "to have a new holder", func() bool { return *lease.Spec.HolderIdentity != killed && *lease.Spec.HolderIdentity != "" })
}

func nodeLocal(r release) {
	r.apply(1, "{mode: DaemonSet, http: {port: 9891}, capacity: {enabled: true}, podSecurityContext: {runAsUser: 1000, runAsNonRoot: true}}")
	// The CSIDriver has storageCapacity, so the scheduler places the pod only once capacity is published.
	claim := r.Claim("data", r.class())
	if got := r.run(claim, "echo local > /data/file; cat /data/file"); got != "local\n" {
		r.T.Fatalf("the pod read %q", got)
	}
	r.Delete(claim)
	r.ExpectClean()
	r.expectQuiet()
	r.uninstall("configmap/" + wellknown.JournalName(r.DriverName, nodeName))
}

func recycling(r release) {
	r.apply(1, fmt.Sprintf(`{replicas: 1, http: {port: 9892},
  recycler: {enabled: true, namespace: %s, image: %q, podTemplate: {spec: {hostNetwork: true}}}}`, r.ExtraNamespace("wipe"), busyboxImage))
	pv := r.PV("pool", func(pv *corev1.PersistentVolume) {
		pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRecycle
	})

	first := r.Claim("first", nil)
	const fill = `cd /data; mkdir -p dir/sub; touch file .hidden ..dots dir/sub/file; ln -s /bin link
chown -R 1234 dir; chmod 0 dir/sub; chmod 1700 dir; ls -A | wc -l`
	if got := r.run(first, fill); got != "5\n" {
		r.T.Fatalf("the first pod printed %q", got)
	}
	r.Delete(first)
	r.WaitFor(pv, "to be Available again", func() bool { return pv.Status.Phase == corev1.VolumeAvailable && pv.Spec.ClaimRef == nil })

	second := r.Claim("second", nil)
	if got := r.run(second, "ls -A /data; echo end"); got != "end\n" {
		r.T.Fatalf("the next claim found:\n%s", got)
	}
	if bound := r.WaitBound(second); bound.UID != pv.UID {
		r.T.Fatalf("the next claim got %s, not the recycled volume", bound.Name)
	}

	r.Patch(pv, `{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}`)
	r.Delete(second)
	r.ExpectClean()
	if pods := r.Kubectl("get", "pods", "--namespace", r.Name("wipe"), "--output=name"); pods != "" {
		r.T.Errorf("the recycler left:\n%s", pods)
	}
	r.expectQuiet()
}

func expansion(r release) {
	r.apply(1, "{replicas: 1, http: {port: 9893}, resizer: {enabled: true}}")
	claim := r.Claim("data", r.class())
	pod := r.launch(claim, "sleep 86400")
	r.WaitFor(pod, "to run", func() bool { return ready(pod) })

	r.Resize(claim, "2Gi")
	r.WaitEvent(claim, wellknown.ReasonFileSystemResizeRequired)
	// The kubelet looks at a pod's volumes when the pod changes, and otherwise only once a minute.
	r.Annotate(pod, "example.com/touched", "yes")
	r.WaitCapacity(claim, "2Gi")
	if calls := r.Driver.Count("NodeExpandVolume"); calls != 1 || len(claim.Status.Conditions) > 0 {
		r.T.Errorf("after %d calls of NodeExpandVolume, the claim has the conditions %v", calls, claim.Status.Conditions)
	}
	r.Delete(pod, claim)
	r.ExpectClean()
	r.expectQuiet()
}

func hungDriver(r release) {
	// Five probes must fail, and then the pod's grace period must pass.
	r.Timeout = 3 * time.Minute
	pod := &r.apply(1, "{replicas: 1, http: {port: 9894}, liveness: {enabled: true, port: 9895}}")[0]
	r.signal(pod, "driver", "SIGSTOP")
	r.WaitFor(pod, "to have its driver restarted", func() bool { return statusOf(pod, "driver").RestartCount > 0 })
	r.WaitEvent(pod, "Unhealthy", "Liveness probe failed")

	if got := r.run(r.Claim("data", r.class()), "echo served"); got != "served\n" {
		r.T.Fatalf("the pod printed %q", got)
	}
	r.Get(pod)
	if restarts := statusOf(pod, "outrigger").RestartCount; restarts > 0 {
		r.T.Errorf("the sidecar restarted %d times", restarts)
	}
}
