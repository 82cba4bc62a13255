package plugin_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/tools"
)

const greetingCRD = `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: greetings.example.csi-outrigger.io}
spec:
  group: example.csi-outrigger.io
  scope: Namespaced
  names: {plural: greetings, kind: Greeting}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
`

const upstreamGreeter = `
kind: Pod
metadata: {name: controller, namespace: storage}
spec:
  containers:
    - {name: csi-attacher, image: example.com/csi-attacher:v4.9.0}
    - {name: csi-greeter, image: example.com/csi-greeter:v1.0.0, args: [--greeting=Ahoy, --timeout=1m]}
`

// buildWithGreeter builds the programs with one more line in the list of roles, and returns their folder.
func buildWithGreeter(s scenario) string {
	root, err := tools.Root()
	s.Must(err)
	list := filepath.Join(root, "pkg/internal/roles/roles.go")
	source, err := os.ReadFile(list)
	s.Must(err)
	edited := strings.NewReplacer("import (", `import ("github.com/csi-outrigger/outrigger/pkg/internal/controller/example"`,
		"recycle.Spec(),", "recycle.Spec(), example.Spec(),").Replace(string(source))
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": {list: s.file("roles.go", edited)}})
	s.Must(err)
	build := exec.Command("go", "build", "-buildvcs=false", "-tags=grpcnotrace", "-ldflags=-w",
		"-overlay="+s.file("overlay.json", string(overlay)), "-o", s.Dir+"/",
		"./cmd/...", "./pkg/internal/roles/generate", "./test/cmd/valuesdoc")
	build.Dir, build.Env = root, append(os.Environ(), "CGO_ENABLED=0")
	s.Output(build)

	tree := filepath.Join(s.Dir, "tree")
	for _, folder := range []string{"charts/outrigger", "docs", "test/internal/harness"} {
		s.Must(os.CopyFS(filepath.Join(tree, folder), os.DirFS(filepath.Join(root, folder))))
	}
	for _, generator := range []string{"generate", "valuesdoc"} {
		generate := exec.Command(filepath.Join(s.Dir, generator))
		generate.Dir = tree
		s.Output(generate)
	}
	return s.Dir
}

func (s scenario) file(name, content string) string {
	path := filepath.Join(s.Dir, name)
	s.Must(os.WriteFile(path, []byte(content), 0o600))
	return path
}

func (s scenario) object(text string) *unstructured.Unstructured {
	o := &unstructured.Unstructured{}
	s.Must(yaml.Unmarshal([]byte(text), o))
	return o
}

// It is not parallel, so that the compiler holds up no other scenario.
func TestARoleIsOnePackageAndOneLine(t *testing.T) {
	s := scenario{cluster.Cluster(t).Scenario(t, harness.Setup{})}
	dir := buildWithGreeter(s)
	plugin := func(args ...string) result { return s.start(s.Command(dir+"/kubectl-outrigger", args...))() }

	t.Log("The docs and the harness have it.")
	for _, path := range []string{"docs/permissions.md", "docs/values.md", "test/internal/harness/roles.json"} {
		text, err := os.ReadFile(filepath.Join(dir, "tree", path))
		s.Must(err)
		s.Must(result{stdout: string(text)}.check(0, "greeter"))
	}

	t.Log("The start checks its permissions.")
	options := harness.SidecarOptions{
		Binary: dir + "/outrigger", Account: s.Account(harness.OutriggerRBAC()),
		Args: []string{"--controllers=provisioner,greeter", "--leader-election", "--greeting=Ahoy", "--greeter-worker-threads=2"},
	}
	refused := s.NewSidecar(options).Launch()
	refused.WaitLog("the greeter is off", "resources: [greetings]")
	refused.Terminate()

	t.Log("The chart names it, and grants it all that it needs.")
	rendered := s.Helm("template", s.Namespace, dir+"/tree/charts/outrigger",
		"--set=driver.image=driver,greeter.enabled=true,attacher.enabled=false,serviceAccount.name=toy,driver.name="+s.DriverName)
	s.Must(result{stdout: rendered}.check(0, "--controllers=provisioner,resizer,snapshotter,greeter"))
	s.Kubectl("apply", "-f", s.file("rendered.yaml", rendered))
	options.Account = "toy"
	sidecar := s.NewSidecar(options)
	s.Until("the rules to take effect", func() bool {
		return s.Command("kubectl", "auth", "can-i", "create", "configmaps", "--as="+s.User("toy")).Run() == nil
	})
	sidecar.Start()

	t.Log("Its missing CRD troubles no other role, and is picked up when it arrives.")
	s.WaitBound(s.Claim("data", s.Class("fast")))
	s.Create(s.object(greetingCRD))
	greeting := s.object("{apiVersion: example.csi-outrigger.io/v1, kind: Greeting, metadata: {name: world}}")
	greeting.SetNamespace(s.Namespace)
	s.Eventually("the CRD to be served", func() error { return s.TryCreate(greeting) })
	s.WaitEvent(greeting, "Greeted", "Ahoy, world")

	t.Log("The plugin shows its Lease, and migrates its upstream twin.")
	s.Must(plugin("status", s.DriverName).check(fine, "greeter held by"))
	s.Must(plugin("migrate", "--controllers=all", "-f", s.file("pod.yaml", upstreamGreeter)).check(fine,
		"--controllers=attacher,greeter", "--greeting=Ahoy", "--greeter-timeout=1m", "resources: [greetings]"))
}
