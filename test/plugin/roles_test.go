package plugin_test

import (
	"maps"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func newScenarioForAllRoles(t *testing.T) scenario {
	s := scenario{cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapAll | testdriver.CapExpand})}
	s.Build("./cmd/kubectl-outrigger")
	s.RunSnapshotController()
	return s
}

func TestExplainAndStatusCoverExpansionsAndSnapshots(t *testing.T) {
	s := newScenarioForAllRoles(t)
	s.Node("n1", "a")
	s.StartSidecar(harness.FastRetry(harness.FastElection("--controllers=all")...)...)
	claim := s.Claim("data", s.Class("fast", harness.Expandable))
	s.WaitBound(claim)
	s.Driver.Inject(testdriver.Fault{Method: testdriver.Expand, Err: status.Error(codes.Internal, "the pool is locked")})
	s.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, ErrAfter: status.Error(codes.Internal, "the bucket is gone")})
	s.Resize(claim, "5Gi")
	s.Snapshot("monday", claim, s.SnapshotClass("daily"))

	s.says("explain pvc/data", stuck, "expansion 1Gi to 5Gi", "the pool is locked")
	s.says("explain volumesnapshot/monday", stuck, "snapshot "+s.Namespace+"/monday Pending", "the bucket is gone")
	s.says("status --rollback "+s.DriverName, stuck, "resizer held by", "snapshotter held by", "snapshots 1 Pending",
		"ResizeFailed", "SnapshotFailed", "rollback NOT clean", "snapshots may be unfinished")

	s.Driver.Heal()
	s.says("explain pvc/data", fine)
	s.says("explain vs/monday", fine)
	s.says("status --rollback "+s.DriverName, fine, "snapshots 1 Ready", "rollback clean")
}

// published is one sidecar in a public driver's manifest.
type published struct {
	Args []string
	Env  map[string]string
}

func TestPublicDriversSidecarsDoTheirJobsAloneAndMerged(t *testing.T) {
	text, err := os.ReadFile("testdata/public-drivers.yaml")
	var drivers map[string]map[string]published
	if err == nil {
		err = yaml.Unmarshal(text, &drivers)
	}
	if err != nil || len(drivers) == 0 {
		t.Fatalf("no drivers: %v", err)
	}
	t.Parallel()
	for name, sidecars := range drivers {
		t.Run(name, func(t *testing.T) {
			s := newScenarioForAllRoles(t)
			s.Node("n1", "a")
			merged := s.migrated(sidecars)
			t.Logf("merged into %d", len(merged))
			s.runAndUse(merged, sidecars)
			for _, kind := range []string{"resizer", "snapshotter", "livenessprobe"} {
				if sidecar, has := sidecars[kind]; has {
					alone := map[string]published{kind: sidecar}
					s.runAndUse(s.migrated(alone), alone)
				}
			}
		})
	}
}

// migrated returns the containers that migrate makes of a pod with those sidecars.
func (s scenario) migrated(sidecars map[string]published) []corev1.Container {
	pod := corev1.Pod{TypeMeta: metav1.TypeMeta{Kind: "Pod"}, ObjectMeta: s.Meta("controller")}
	for _, kind := range slices.Sorted(maps.Keys(sidecars)) {
		c := corev1.Container{Name: kind, Image: "example.com/csi-" + kind, Args: sidecars[kind].Args}
		for _, name := range slices.Sorted(maps.Keys(sidecars[kind].Env)) {
			value := sidecars[kind].Env[name]
			if strings.HasPrefix(value, "fieldRef:") {
				value = s.Namespace
			}
			c.Env = append(c.Env, corev1.EnvVar{Name: name, Value: value})
		}
		// Each reaches one socket through a mount path of its own choice.
		folder := regexp.MustCompile(`(/[\w/]+)/[\w-]+\.sock`).FindStringSubmatch(strings.Join(c.Args, " ") + " " + sidecars[kind].Env["ADDRESS"])
		if folder != nil {
			c.VolumeMounts = []corev1.VolumeMount{{Name: "socket", MountPath: folder[1]}}
		}
		pod.Spec.Containers = append(pod.Spec.Containers, c)
	}
	input, err := yaml.Marshal(pod)
	s.Must(err)
	migrate := s.command("migrate", "--controllers=all")
	migrate.Stdin = strings.NewReader(string(input))
	output, _, _ := strings.Cut(s.Output(migrate), "\n---\n")
	containers := decode[corev1.Pod](s, result{stdout: output}).Spec.Containers
	if len(containers) != 1 {
		s.T.Errorf("%d sidecars became %d containers:\n%s", len(sidecars), len(containers), output)
	}
	return containers
}

// runAndUse starts containers as a kubelet would, with this machine's socket and ports, and gives each sidecar's role some work.
func (s scenario) runAndUse(containers []corev1.Container, sidecars map[string]published) {
	listeners := regexp.MustCompile(`^--(csi-address|http-endpoint|metrics-address|liveness-endpoint|health-port|enable-capacity)(=.*)?$`)
	for _, c := range containers {
		sidecar := s.NewSidecar(harness.SidecarOptions{NoHTTP: true})
		for _, arg := range c.Args {
			for _, v := range c.Env {
				arg = strings.ReplaceAll(arg, "$("+v.Name+")", v.Value)
			}
			if !listeners.MatchString(arg) {
				sidecar.Args = append(sidecar.Args, arg)
			}
		}
		_, probes := sidecars["livenessprobe"]
		if probes {
			sidecar.Args = append(sidecar.Args, "--liveness-endpoint="+sidecar.Address)
		}
		defer sidecar.Start().Terminate()
		if probes {
			sidecar.WaitStatus("/healthz", http.StatusOK)
		}
	}
	name := strings.Join(slices.Sorted(maps.Keys(sidecars)), "-")
	class := s.Class(name, harness.Expandable)
	pv := s.PV(name, func(pv *corev1.PersistentVolume) { pv.Spec.StorageClassName = class.Name })
	claim := s.Claim(name, class, func(c *corev1.PersistentVolumeClaim) { c.Spec.VolumeName = pv.Name })
	s.WaitBound(claim)
	if _, has := sidecars["resizer"]; has {
		s.Resize(claim, "2Gi")
		s.WaitCapacity(claim, "2Gi")
	}
	if _, has := sidecars["snapshotter"]; has {
		s.WaitReady(s.Snapshot(name, claim, s.SnapshotClass(name)))
	}
}
