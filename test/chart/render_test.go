package chart

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/yaml"
)

// wantYAML compares got with the same type read from YAML.
func wantYAML[T any](t *testing.T, got T, want string) {
	t.Helper()
	var wanted T
	if err := yaml.UnmarshalStrict([]byte(want), &wanted); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(wanted, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestANameAndAnImageGiveAHighlyAvailableController(t *testing.T) {
	t.Parallel()
	m := render(t, "{}")
	wantYAML(t, m.kinds(), "[ClusterRole, ClusterRoleBinding, Deployment, PodDisruptionBudget, Role, RoleBinding, ServiceAccount]")
	deployment := one[appsv1.Deployment](t, m, "Deployment")
	pod, sidecar := deployment.Spec.Template.Spec, m.container(t, "outrigger")

	wantYAML(t, deployment.Spec.Replicas, "2")
	wantYAML(t, sidecar.Args, `[--csi-address=/csi/csi.sock, "--controllers=provisioner,attacher,resizer,snapshotter", --leader-election,
  "--http-endpoint=:9890", --journal=required, --adaptive-concurrency]`)
	wantYAML(t, pod.Volumes, "[{name: socket-dir, emptyDir: {}}]")
	for _, container := range []corev1.Container{sidecar, m.container(t, "driver")} {
		wantYAML(t, container.VolumeMounts, "[{name: socket-dir, mountPath: /csi}]")
	}
	wantYAML(t, pod.NodeSelector, "{kubernetes.io/os: linux}")
	wantYAML(t, pod.PriorityClassName, "system-cluster-critical")
	wantYAML(t, []string{sidecar.LivenessProbe.HTTPGet.Path, sidecar.ReadinessProbe.HTTPGet.Path}, "[/healthz, /readyz]")
	if sidecar.Resources.Requests.Cpu().IsZero() || sidecar.Resources.Limits.Memory().IsZero() {
		t.Errorf("the sidecar's resources are %v", sidecar.Resources)
	}
	apart := pod.Affinity.PodAntiAffinity.PreferredDuringSchedulingIgnoredDuringExecution[0].PodAffinityTerm.LabelSelector
	budget := one[policyv1.PodDisruptionBudget](t, m, "PodDisruptionBudget").Spec.Selector
	if !cmp.Equal(apart, deployment.Spec.Selector) || !cmp.Equal(budget, deployment.Spec.Selector) {
		t.Errorf("the anti-affinity selects %v and the budget %v, want %v", apart, budget, deployment.Spec.Selector)
	}
}

func TestValuesBecomeFlags(t *testing.T) {
	t.Parallel()
	m := render(t, `
socket: {path: /run/csi/a.sock}
provisioner: {dynamic: false, topology: false, snapshots: false, crossNamespaceSources: true,
  extraCreateMetadata: true, defaultFsType: xfs, timeout: 2m}
attacher: {timeout: 1m30s}
resizer: {enabled: false}
snapshotter: {enabled: false}
adaptiveConcurrency: false
capacity: {enabled: true, ownerLevel: 0}
recycler: {enabled: true, namespace: wipe, image: "wiper:1", timeout: 1m, timeoutPerGiB: 5s}
journal: {mode: auto}
http: {enabled: false}
log: {level: 4, format: json}
image: {repository: example.com/o, tag: "1", digest: "sha256:`+strings.Repeat("a", 64)+`"}
extraArgs: ["--leader-election-labels=a: b #c"]`)
	sidecar := m.container(t, "outrigger")
	wantYAML(t, sidecar.Args, `[--csi-address=/run/csi/a.sock, "--controllers=provisioner,attacher,recycler", --leader-election,
  --journal=auto, --enable-dynamic-provisioning=false, --feature-gates=Topology=false, --snapshot-orphan-sweep-interval=0,
  --feature-gates=CrossNamespaceVolumeDataSource=true, --extra-create-metadata, --default-fstype=xfs,
  --provisioner-timeout=2m, --attacher-timeout=1m30s, --enable-capacity, --capacity-ownerref-level=0,
  "--recycler-image=wiper:1", --recycler-namespace=wipe, --recycler-timeout=1m, --recycler-timeout-per-gib=5s,
  --logging-format=json, --v=4, "--leader-election-labels=a: b #c"]`)
	wantYAML(t, sidecar.Image, "example.com/o:1@sha256:"+strings.Repeat("a", 64))
	wantYAML(t, sidecar.VolumeMounts, "[{name: socket-dir, mountPath: /run/csi}]")
	if sidecar.Ports != nil || sidecar.LivenessProbe != nil || sidecar.ReadinessProbe != nil {
		t.Errorf("without HTTP the sidecar still has a port or a probe: %v", sidecar)
	}
}

func TestTheSidecarRunsAsAUserThatCanOpenTheSocket(t *testing.T) {
	const dropAll = "capabilities: {drop: [ALL]}"
	for values, want := range map[string]string{
		"{}": "runAsUser: 0, capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}",
		"{podSecurityContext: null, driver: {container: null}}": "runAsUser: 0, capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}",
		"podSecurityContext: {runAsNonRoot: true}":              dropAll,
		"podSecurityContext: {runAsUser: 1000670000}": "runAsUser: 1000670000, runAsNonRoot: true, " +
			dropAll,
		"{podSecurityContext: {runAsUser: 7}, driver: {securityContext: {runAsUser: 0}}}": "runAsUser: 0, runAsNonRoot: false, " + dropAll,
		"{securityContext: {runAsUser: 7}, driver: {securityContext: {runAsUser: 0}}}":    "runAsUser: 7, runAsNonRoot: true, " + dropAll,
	} {
		t.Run(values, func(t *testing.T) {
			t.Parallel()
			wantYAML(t, render(t, values).container(t, "outrigger").SecurityContext,
				"{allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, seccompProfile: {type: RuntimeDefault}, "+want+"}")
		})
	}
}

func TestTheDriverAndExtraContainersAreConfigurable(t *testing.T) {
	t.Parallel()
	m := render(t, `
driver:
  command: [/driver]
  args: [--endpoint=$(CSI_ENDPOINT)]
  env: [{name: CSI_ENDPOINT, value: /csi/csi.sock}]
  volumeMounts: [{name: data, mountPath: /data}]
  securityContext: {privileged: true}
  container: {name: plugin, workingDir: /data}
extraVolumes: [{name: data, emptyDir: {}}]
extraContainers:
  - {name: resizer, image: r}
  - {name: probe, image: p, securityContext: {runAsUser: 1}, volumeMounts: [{name: socket-dir, mountPath: /csi/, readOnly: true}]}
podLabels: {team: a, app.kubernetes.io/name: other}
podSpec: {hostPID: true}
antiAffinity: required
updateStrategy: {type: Recreate}`)
	wantYAML(t, m.container(t, "plugin"), `
name: plugin
image: example.com/csi-driver:1.0
command: [/driver]
args: [--endpoint=$(CSI_ENDPOINT)]
workingDir: /data
env: [{name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}, {name: CSI_ENDPOINT, value: /csi/csi.sock}]
volumeMounts: [{name: socket-dir, mountPath: /csi}, {name: data, mountPath: /data}]
securityContext: {privileged: true}`)
	resizer, sidecar := m.container(t, "resizer"), m.container(t, "outrigger")
	if !cmp.Equal(resizer.VolumeMounts, sidecar.VolumeMounts) || !cmp.Equal(resizer.SecurityContext, sidecar.SecurityContext) {
		t.Errorf("the resizer lacks the sidecar's socket or security context: %v", resizer)
	}
	wantYAML(t, m.container(t, "probe"),
		"{name: probe, image: p, securityContext: {runAsUser: 1}, volumeMounts: [{name: socket-dir, mountPath: /csi/, readOnly: true}]}")
	pod := m.pod(t)
	wantYAML(t, []string{pod.Labels["team"], pod.Labels["app.kubernetes.io/name"]}, "[a, outrigger]")
	wantYAML(t, pod.Spec.HostPID, "true")
	wantYAML(t, len(pod.Spec.Affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution), "1")
	wantYAML(t, one[appsv1.Deployment](t, m, "Deployment").Spec.Strategy, "type: Recreate")
}

func TestADaemonSetProvisionsForItsOwnNode(t *testing.T) {
	t.Parallel()
	m := render(t, "{mode: DaemonSet, capacity: {enabled: true}, csiDriver: {create: true}}")
	wantYAML(t, m.kinds(), "[CSIDriver, ClusterRole, ClusterRoleBinding, DaemonSet, Role, RoleBinding, ServiceAccount]")
	wantYAML(t, m.container(t, "outrigger").Args, `[--csi-address=/csi/csi.sock, "--controllers=provisioner,snapshotter", --node-deployment,
  "--http-endpoint=:9890", --journal=required, --adaptive-concurrency, --enable-capacity, --capacity-ownerref-level=1]`)
	wantYAML(t, one[storagev1.CSIDriver](t, m, "CSIDriver").Spec,
		"{attachRequired: false, storageCapacity: true, fsGroupPolicy: ReadWriteOnceWithFSType, seLinuxMount: false, podInfoOnMount: false}")
}

func TestTheCSIDriverAndStorageClassesAreTheDrivers(t *testing.T) {
	t.Parallel()
	m := render(t, `
csiDriver: {create: true, attachRequired: false, fsGroupPolicy: File, seLinuxMount: true, spec: {requiresRepublish: true}}
storageClasses:
  - {name: plain}
  - name: fast
    default: true
    annotations: {csi-outrigger.io/param.team: "${pvc.labels['team']:-{{ none }}"}
    parameters: {iops: "3000"}
    reclaimPolicy: Retain
    volumeBindingMode: WaitForFirstConsumer`)
	driver := one[storagev1.CSIDriver](t, m, "CSIDriver")
	wantYAML(t, driver.Name, driverName)
	wantYAML(
		t,
		driver.Spec,
		"{attachRequired: false, storageCapacity: false, fsGroupPolicy: File, seLinuxMount: true, podInfoOnMount: false, "+
			"requiresRepublish: true}",
	)
	classes := all[storagev1.StorageClass](t, m, "StorageClass")
	for i := range classes {
		classes[i].APIVersion, classes[i].Kind, classes[i].Labels = "", "", nil
	}
	wantYAML(t, classes, `
- {metadata: {name: plain}, provisioner: csi.example.com}
- metadata:
    name: fast
    annotations: {csi-outrigger.io/param.team: "${pvc.labels['team']:-{{ none }}", storageclass.kubernetes.io/is-default-class: "true"}
  provisioner: csi.example.com
  parameters: {iops: "3000"}
  reclaimPolicy: Retain
  volumeBindingMode: WaitForFirstConsumer`)
}

func TestANewRecyclerTemplateRestartsThePods(t *testing.T) {
	t.Parallel()
	var mounted []string
	for _, class := range []string{"a", "b"} {
		m := render(t, "recycler: {enabled: true, podTemplate: {spec: {priorityClassName: "+class+"}}}")
		config := one[corev1.ConfigMap](t, m, "ConfigMap")
		wantYAML(t, config.Data, `pod.yaml: "apiVersion: v1\nkind: Pod\nspec:\n  priorityClassName: `+class+`\n"`)
		wantYAML(t, m.pod(t).Spec.Volumes[1].ConfigMap.Name, config.Name)
		mounted = append(mounted, config.Name)
	}
	if len(slices.Compact(mounted)) != 2 {
		t.Errorf("both templates are mounted as %s", mounted[0])
	}
}

func TestBadValuesAreRefusedWithTheReason(t *testing.T) {
	for values, want := range map[string]string{
		`driver: {name: ""}`:                           "--set driver.name=",
		`driver: {image: ""}`:                          "--set driver.image=",
		"driver: {name: example.com/csi}":              "does not match pattern",
		"driver: {imgae: x}":                           "imgae",
		"replicaCount: 3":                              "replicaCount",
		"mode: StatefulSet":                            "DaemonSet",
		"provisioner: {timeout: 2 minutes}":            "does not match pattern",
		"storageClasses: [{name: a, parameter: {}}]":   "parameter",
		"leaderElection: {enabled: false}":             "needs replicas=1",
		"serviceAccount: {create: false}":              "needs serviceAccount.name",
		"alerts: {enabled: true}":                      "Set podMonitor.enabled, or alerts.selector",
		"{mode: DaemonSet, recycler: {enabled: true}}": "needs mode=Deployment",
		"{mode: DaemonSet, provisioner: {enabled: false}, snapshotter: {enabled: false}}": "no role is enabled",
		"{mode: DaemonSet, capacity: {enabled: true, ownerLevel: 2}}":                     "Use 1",
		"{capacity: {enabled: true}, provisioner: {enabled: false}}":                      "needs provisioner.enabled",
		"{podMonitor: {enabled: true}, http: {enabled: false}}":                           "needs http.enabled",
		"{embedded: true, podMonitor: {enabled: true}}":                                   "podMonitor.podLabels is required",
		"{embedded: true, rbac: {secrets: {namespaces: [a]}}}":                            "Set it to the parent chart's ServiceAccount",
		"alerts: {enabled: true, selector: 'a=\"b\"', disabled: [Nope]}":                  "The alerts are OutriggerAbsent,",
	} {
		t.Run(values, func(t *testing.T) {
			t.Parallel()
			_, err := helm(t, []string{minimal, values}, "template", "x", chartDir)
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want an error with %q", err, want)
			}
		})
	}
}

func TestTheChartPassesHelmsLint(t *testing.T) {
	t.Parallel()
	_, err := helm(t, []string{minimal, monitoring, "{csiDriver: {create: true}, storageClasses: [{name: a}]}"}, "lint", "--strict", chartDir)
	if err != nil {
		t.Error(err)
	}
}
