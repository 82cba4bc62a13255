package migrate_test

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/migrate"
)

func options() migrate.Options {
	return migrate.Options{Image: "example.com/outrigger:v1", Namespace: "given"}
}

// rewrite also checks that a second run changes nothing.
func rewrite(t *testing.T, input string, opts migrate.Options) (output, notes string) {
	t.Helper()
	first, err := migrate.Rewrite([]byte(input), opts)
	if err != nil {
		t.Fatal(err)
	}
	second, err := migrate.Rewrite(first.Output, opts)
	if err != nil || !bytes.Equal(first.Output, second.Output) {
		t.Errorf("a second run: error %v, difference %s", err, cmp.Diff(string(first.Output), string(second.Output)))
	}
	return string(first.Output), strings.Join(append(first.Notes, first.Warnings...), "\n")
}

func fixture(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func same[T any](t *testing.T, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func contains(t *testing.T, text, want string) {
	t.Helper()
	if !strings.Contains(text, want) {
		t.Errorf("no %q in:\n%s", want, text)
	}
}

func TestOnlyTheSidecarsAndTheRBACChange(t *testing.T) {
	for name, save := range map[string]func(string) string{
		"as written":     func(s string) string { return s },
		"CRLF and a BOM": func(s string) string { return "\ufeff" + strings.ReplaceAll(s, "\n", "\r\n") },
	} {
		t.Run(name, func(t *testing.T) {
			got, notes := rewrite(t, save(fixture(t, "driver.yaml")), options())
			same(t, strings.TrimPrefix(save(fixture(t, "driver.migrated.yaml")), "\ufeff"), got)
			contains(t, notes, "dropped port 8081 (attacher) of csi-attacher")
		})
	}
}

func TestADamagedFileIsRefusedOrMigratedForGood(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	scraps := []string{
		"\n",
		"\r\n",
		"\r",
		" ",
		"# c",
		"- ",
		"[",
		"]",
		"{}",
		",",
		": ",
		"'",
		`"`,
		"|",
		"&a ",
		"*labels",
		"null",
		"!!str ",
		"? ",
		"é",
		"---\n",
		"\t",
	}
	original, migrated := fixture(t, "driver.yaml"), 0
	for range 500 {
		at := len(original) - random.IntN(1500)
		input := original[:at] + scraps[random.IntN(len(scraps))] + original[min(at+random.IntN(3)*random.IntN(30), len(original)):]
		if _, err := migrate.Rewrite([]byte(input), options()); err == nil {
			got, _ := rewrite(t, input, options())
			same(t, original[:600], got[:600])
			migrated++
		}
	}
	if migrated < 100 {
		t.Errorf("only %d inputs were migrated", migrated)
	}
}

// list turns documents into one List, in JSON on one line.
func list(t *testing.T, docs string) []byte {
	t.Helper()
	var items []json.RawMessage
	for doc := range strings.SplitSeq(docs, "\n---\n") {
		item, err := yaml.YAMLToJSON([]byte(doc))
		if err != nil {
			t.Fatal(err)
		}
		items = append(items, item)
	}
	out, err := json.Marshal(map[string]any{"apiVersion": "v1", "kind": "List", "items": items})
	if err != nil {
		t.Fatal(err)
	}
	return out
}

func TestAListStaysOneListInItsLayout(t *testing.T) {
	for name, layout := range map[string]func([]byte) ([]byte, error){
		"YAML":         yaml.JSONToYAML,
		"compact JSON": func(b []byte) ([]byte, error) { return b, nil },
		"JSON with tabs": func(b []byte) ([]byte, error) {
			return json.MarshalIndent(json.RawMessage(b), "", "\t")
		},
	} {
		t.Run(name, func(t *testing.T) {
			input, err := layout(list(t, fixture(t, "driver.yaml")))
			if err != nil {
				t.Fatal(err)
			}
			got, _ := rewrite(t, string(input), options())
			value, err := yaml.YAMLToJSON([]byte(got))
			if err != nil {
				t.Fatal(err)
			}
			same(t, string(list(t, fixture(t, "driver.migrated.yaml"))), string(value))
			if name != "YAML" {
				again, err := layout([]byte(got))
				if err != nil {
					t.Fatal(err)
				}
				same(t, string(again), got)
			}
		})
	}
}

func TestAListMayEndWithASidecar(t *testing.T) {
	got, _ := rewrite(t, "kind: List\nitems:\n- kind: Pod\n  spec:\n    containers:\n    - image: csi-provisioner\n", options())
	contains(t, got, "\n  kind: RoleBinding\n")
}

func pod(containers ...string) string {
	return "kind: Pod\nmetadata: {name: p}\nspec:\n  containers:\n  - {" + strings.Join(containers, "}\n  - {") + "}\n"
}

const (
	provisioner = "name: prov, image: csi-provisioner, "
	attacher    = "name: att, image: csi-attacher, "
)

func TestSidecarsInSeparatePodsKeepOneRoleEach(t *testing.T) {
	got, _ := rewrite(t, pod(provisioner+"args: [--timeout=1m]")+"---\n"+pod(attacher), options())
	contains(t, got, "[--controllers=provisioner, --timeout=1m]")
	contains(t, got, "[--controllers=attacher]")
	same(t, 2, strings.Count(got, options().Image))
}

func TestUpstreamsImagesAreFoundInAnyRegistry(t *testing.T) {
	for container, want := range map[string]bool{
		"image: 'quay.io/k8scsi/csi-attacher:v2.2.0'":                     true,
		"image: 'mirror:5000/csi-provisioner@sha256:abc'":                 true,
		"image: 'example.com/mirrored-sig-storage-csi-provisioner:v5'":    true,
		"image: 'example.com/os/ose-csi-external-attacher-rhel9:v4.16'":   true,
		"image: 'example.com/kubernetes-csi/external-provisioner:v5-1'":   true,
		"name: csi-attacher, image: PLACEHOLDER, args: [-csi-address=/s]": true,
		"name: csi-provisioner, image: example.com/the-driver":            false,
		"name: csi-attacher, image: outrigger, args: [-csi-address=/s]":   false,
		"image: example.com/csi-provisioner/driver":                       false,
		"image: example.com/local-volume-provisioner":                     false,
		"image: example.com/csi-resizer, args: [-csi-address=/s]":         false,
	} {
		if got, _ := rewrite(t, pod(container), options()); strings.Contains(got, "--controllers=") != want {
			t.Errorf("%s: replaced = %t", container, !want)
		}
	}
}

func TestWhatCannotBeReplacedIsExplained(t *testing.T) {
	for input, want := range map[string]string{
		pod(provisioner + "args: [--vendor-flag]"): `line 5: Pod/p: cannot replace container "prov": "--vendor-flag" is ` +
			`not a flag of upstream's csi-provisioner`,
		pod(attacher + "command: [sh, -c, exec /csi-attacher]"):  `its command runs "sh"`,
		pod(attacher + "args: [--timeout]"):                      "--timeout, lacks a value",
		pod(attacher + "args: [$(MORE)]"):                        `"$(MORE)" could be any flag`,
		pod(attacher + "args: --v=2"):                            "its args is not a list",
		pod(attacher+"env: &e []", "name: d, image: d, env: *e"): "anchor &e",
		"{{- if .Values.on }}\nkind: Pod\n{{- end }}\n":          "pipe `helm template`",
		"# nothing\n": "no Kubernetes object",
	} {
		result, err := migrate.Rewrite([]byte(input), options())
		if err == nil || result.Output != nil {
			t.Fatalf("no error for:\n%s", input)
		}
		contains(t, err.Error(), want)
	}
}

func registrar(folder string) string {
	return "---\n" + pod("image: registrar, args: [--kubelet-registration-path=$(SOCKET)], "+
		"env: [{name: SOCKET, value: /var/lib/kubelet/plugins/"+folder+"/csi.sock}]")
}

func TestTheJournalsRuleIsAsNarrowAsTheInputAllows(t *testing.T) {
	for name, tc := range map[string]struct{ input, driver, want, note string }{
		"by option":             {pod(provisioner), "x.io", "resourceNames: [outrigger-x.io]", `assumes "given"`},
		"an attacher's":         {pod(attacher), "x.io", "resourceNames: [outrigger.attacher.x.io]\n    verbs: [get, update]", ""},
		"read by a provisioner": {pod(provisioner), "x.io", "resourceNames: [outrigger.attacher.x.io]\n    verbs: [get]\n", ""},
		"by the arguments":      {pod(provisioner, "image: d, args: [--drivername=y.io]"), "", "resourceNames: [outrigger-y.io]", ""},
		"by a variable in them": {pod(provisioner, "image: d, env: [{name: N, value: y.io}], args: [--driver-name, $(N)]"),
			"", "[outrigger-y.io]", ""},
		"by a variable": {pod(provisioner, "image: d, env: [{name: CSI_DRIVER_NAME, value: y.io}]"),
			"", "[outrigger-y.io]", "to be y.io"},
		"by a class": {pod(provisioner) + "---\n{kind: StorageClass, provisioner: y.io}\n" +
			"---\n{kind: StorageClass, provisioner: kubernetes.io/x}\n",
			"", "resourceNames: [outrigger-y.io]", "to be y.io"},
		"by the registrar":           {pod(provisioner) + registrar("y.io"), "", "resourceNames: [outrigger-y.io]", "to be y.io"},
		"not by a folder's own name": {pod(provisioner) + registrar("csi-hostpath"), "", "[configmaps]\n    verbs: [get, update]", "EVERY"},
		"unknown":                    {pod(provisioner), "", "[configmaps]\n    verbs: [get, update]", "Pass --driver"},
		"on each node": {
			pod(provisioner + "args: [--node-deployment]"), "x.io", "[configmaps]\n    verbs: [get, update]", "each node has its own journal",
		},
		"Leases elsewhere": {pod(attacher + "args: [--leader-election, --leader-election-namespace=far]"), "",
			"  namespace: far\nrules:\n  - apiGroups: [coordination.k8s.io]", ""},
	} {
		t.Run(name, func(t *testing.T) {
			opts := options()
			opts.Driver = tc.driver
			got, notes := rewrite(t, tc.input, opts)
			contains(t, got, tc.want)
			contains(t, notes, tc.note)
		})
	}
}
