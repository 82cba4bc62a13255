// Package policy prints a MutatingAdmissionPolicy that puts Outrigger's stand-in images into a driver's controller pods.
package policy

import (
	"bytes"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/yaml"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/grants"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/migrate"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/objects"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/sidecars"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Print returns a policy, its binding and RBAC for each service account that runs a controller in some manifests, migrated or not.
func Print(input []byte, opts migrate.Options) (result migrate.Result, _ error) {
	set, err := objects.Read(input, opts.Namespace)
	if err != nil {
		return result, err
	}
	image, err := parseImage(opts.Image)
	if err != nil {
		return result, err
	}
	if err := checkArguments(input, opts); err != nil {
		return result, err
	}
	chosen := chosenSidecars(opts.Controllers)
	accounts := controllerAccounts(set, &result)
	if len(accounts) == 0 {
		reasons := append([]string{"the input has no controller pod for a policy to change."}, result.Warnings...)
		return result, errors.New(strings.Join(reasons, " "))
	}
	drivers := driverNames(set, opts.Driver)
	if len(drivers) == 0 {
		return result, errors.New("the input has no CSIDriver, and the policy's RBAC needs the driver's name; pass --driver")
	}
	var out printer
	for _, account := range accounts {
		if err := checkNames(account); err != nil {
			return result, err
		}
		// The RBAC comes first, so that no pod is swapped without it.
		for _, driver := range drivers {
			out.addPermissions(account, migrate.Options{Driver: driver, Namespace: account.Namespace, Controllers: opts.Controllers})
		}
		out.addPolicy(account, chosen, image)
		result.Notes = append(result.Notes, fmt.Sprintf("New pods of service account %s in %s get Outrigger for: %s. "+
			"Pods that run now stay as they are.", account.Name, account.Namespace, strings.Join(chosen, ", ")))
	}
	result.Output = out.text.Bytes()
	return result, out.err
}

// checkArguments fails on a command line that a stand-in would not start with, since the policy leaves it as it is.
func checkArguments(input []byte, opts migrate.Options) error {
	migrated, err := migrate.Rewrite(input, opts)
	for _, note := range migrated.Notes {
		if where, word, dropped := strings.Cut(note, "dropped the argument "); dropped && !harmlessWord.MatchString(word) {
			return fmt.Errorf("%sa stand-in would refuse the argument %s Remove it first", where, word)
		}
	}
	return err
}

var harmlessWord = regexp.MustCompile(`^"(true)?"`)

func chosenSidecars(words []string) []string {
	all := append(roles.All().Names(role.HasUpstream), role.LivenessProbe)
	if len(words) == 0 {
		words = roles.All().Names(role.IsDefault)
	}
	return slices.DeleteFunc(all, func(name string) bool { return !slices.Contains(words, name) && !slices.Contains(words, "all") })
}

// controllerAccounts warns of each controller that a policy cannot cover.
func controllerAccounts(set *objects.Set, result *migrate.Result) (accounts []grants.Account) {
	for _, w := range set.Workloads {
		pod := &w.Spec.Template.Spec
		account := grants.Account{Namespace: w.Namespace, Name: objects.ServiceAccount(pod)}
		containers := sidecars.Of(pod)
		switch {
		case slices.ContainsFunc(containers, sidecars.Container.IsCombined):
			result.Warnings = append(result.Warnings, fmt.Sprintf("%s is not covered: no image stands in for csi-sidecars.", w))
		case !slices.ContainsFunc(containers, isController):
		case w.Kind == objects.DaemonSet:
			result.Warnings = append(result.Warnings, fmt.Sprintf("%s is not covered: the policy never changes a DaemonSet's pods.", w))
		case !slices.Contains(accounts, account):
			accounts = append(accounts, account)
		}
	}
	return accounts
}

func isController(c sidecars.Container) bool {
	if c.IsOutrigger() {
		return c.StandsInFor() != role.LivenessProbe && !slices.Contains(c.Words, "--controllers=none")
	}
	return c.Upstream() != "" && c.Upstream() != role.LivenessProbe
}

func driverNames(set *objects.Set, given string) (names []string) {
	if given != "" {
		names = append(names, given)
	}
	for _, driver := range set.CSIDrivers {
		names = append(names, driver.Name)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func checkNames(account grants.Account) error {
	name := wellknown.PolicyName(account.Namespace, account.Name)
	if problems := validation.IsDNS1123Subdomain(name); len(problems) > 0 {
		return fmt.Errorf("the namespace and the service account give the policy the name %q, which is not valid: %s", name, problems[0])
	}
	return nil
}

// standIns are the images that a release has beside Outrigger's own.
type standIns struct{ repository, tag string }

func (s standIns) of(sidecar string) string {
	return s.repository + "-" + role.Program(sidecar) + s.tag
}

func parseImage(image string) (standIns, error) {
	name, _, _ := strings.Cut(path.Base(image), ":")
	if strings.Contains(image, "@") || !strings.HasSuffix(name, "outrigger") {
		return standIns{}, fmt.Errorf("the stand-ins' images cannot be told from --image %q; write it as REGISTRY/outrigger:TAG, "+
			"with no digest, and keep outrigger-csi-provisioner and the others beside it", image)
	}
	tag := strings.TrimPrefix(path.Base(image), name)
	return standIns{strings.TrimSuffix(image, tag), tag}, nil
}

// printer collects YAML documents and their errors.
type printer struct {
	text bytes.Buffer
	err  error
}

func add[T any](p *printer, object T) {
	text, err := yaml.Marshal(object)
	p.err = errors.Join(p.err, err)
	p.text.WriteString("---\n")
	p.text.Write(text)
}

// addPermissions repeats what a migration grants, under other names: the upgrade that brings upstream back deletes the migration's roles.
func (p *printer) addPermissions(account grants.Account, opts migrate.Options) {
	text, err := migrate.Permissions(account.Name, nil, opts)
	if err != nil {
		p.err = errors.Join(p.err, err)
		return
	}
	set, err := objects.Read(text, account.Namespace)
	if err != nil {
		p.err = errors.Join(p.err, err)
		return
	}
	suffix := ".policy." + opts.Driver
	for _, r := range set.ClusterRoles {
		r.Name += suffix
		add(p, r)
	}
	for _, b := range set.ClusterRoleBindings {
		b.Name, b.RoleRef.Name = b.Name+suffix, b.RoleRef.Name+suffix
		add(p, b)
	}
	for _, r := range set.Roles {
		r.Name += suffix
		add(p, r)
	}
	for _, b := range set.RoleBindings {
		b.Name, b.RoleRef.Name = b.Name+suffix, b.RoleRef.Name+suffix
		add(p, b)
	}
}

func (p *printer) addPolicy(account grants.Account, chosen []string, image standIns) {
	name, version := wellknown.PolicyName(account.Namespace, account.Name), admissionv1.SchemeGroupVersion.String()
	// A pod that exists is never touched: a new image would restart its container.
	newPods := admissionv1.RuleWithOperations{
		Operations: []admissionv1.OperationType{admissionv1.Create},
		Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods"}},
	}
	add(p, admissionv1.MutatingAdmissionPolicy{
		TypeMeta:   metav1.TypeMeta{APIVersion: version, Kind: "MutatingAdmissionPolicy"},
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{wellknown.AnnPolicyControllers: strings.Join(chosen, ",")}},
		Spec: admissionv1.MutatingAdmissionPolicySpec{
			FailurePolicy:      new(admissionv1.Ignore),
			ReinvocationPolicy: admissionv1.NeverReinvocationPolicy,
			MatchConstraints: &admissionv1.MatchResources{
				NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: account.Namespace}},
				ResourceRules:     []admissionv1.NamedRuleWithOperations{{RuleWithOperations: newPods}},
			},
			MatchConditions: []admissionv1.MatchCondition{
				{Name: "service-account", Expression: fmt.Sprintf(`object.spec.?serviceAccountName.orValue("default") == %q`, account.Name)},
				{Name: "no-node-plugin", Expression: `!object.metadata.?ownerReferences.orValue([]).exists(o, o.kind == "DaemonSet")`},
			},
			Variables: variables(chosen, image),
			Mutations: []admissionv1.Mutation{
				{PatchType: admissionv1.PatchTypeJSONPatch, JSONPatch: &admissionv1.JSONPatch{Expression: patch(chosen)}},
			},
		},
	})
	add(p, admissionv1.MutatingAdmissionPolicyBinding{
		TypeMeta:   metav1.TypeMeta{APIVersion: version, Kind: "MutatingAdmissionPolicyBinding"},
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       admissionv1.MutatingAdmissionPolicyBindingSpec{PolicyName: name},
	})
}
