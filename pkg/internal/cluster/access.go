package cluster

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// Rule is a permission, as in a Role if it has a namespace and else as in a ClusterRole.
type Rule struct {
	Group, Resource string
	Verbs           []string
	Namespace, Name string
}

// String is the rule as it would be written in a manifest, and where it belongs.
func (r Rule) String() string {
	names, role := "", "ClusterRole"
	if r.Name != "" {
		names = " resourceNames: [" + r.Name + "],"
	}
	if r.Namespace != "" {
		role = "Role in namespace " + r.Namespace
	}
	return fmt.Sprintf("%s: {apiGroups: ['%s'], resources: [%s],%s verbs: [%s]}",
		role, r.Group, r.Resource, names, strings.Join(r.Verbs, ", "))
}

// Access is the API server's answer on a set of rules.
type Access struct {
	denied map[authorizationv1.ResourceAttributes]bool
	// updated are the resources whose patches count as granted, because an Updater can stand in.
	updated sets.Set[string]
}

func (r Rule) attributes(verb string) authorizationv1.ResourceAttributes {
	resource, subresource, _ := strings.Cut(r.Resource, "/")
	return authorizationv1.ResourceAttributes{
		Verb:        verb,
		Group:       r.Group,
		Resource:    resource,
		Subresource: subresource,
		Namespace:   r.Namespace,
		Name:        r.Name,
	}
}

// Review asks the API server which of the rules this process has been granted. Get and update together count as patch.
func Review(ctx context.Context, client kubernetes.Interface, rules []Rule) (Access, error) {
	access, err := ask(ctx, client, rules)
	if err != nil {
		return Access{}, err
	}
	unpatchable := slices.DeleteFunc(access.Missing(rules...), func(r Rule) bool { return !slices.Contains(r.Verbs, "patch") })
	var substitutes []Rule
	for _, rule := range unpatchable {
		substitutes = append(substitutes, rule.inPlaceOfPatch()...)
	}
	substitute, err := ask(ctx, client, substitutes)
	if err != nil {
		return Access{}, err
	}
	for _, rule := range unpatchable {
		if substitute.Has(rule.inPlaceOfPatch()...) {
			delete(access.denied, rule.attributes("patch"))
			access.updated.Insert(rule.Resource)
		}
	}
	return access, nil
}

// inPlaceOfPatch returns what an Updater needs. It reads the object itself, also to write its status.
func (r Rule) inPlaceOfPatch() []Rule {
	get, update := r, r
	get.Resource, _, _ = strings.Cut(r.Resource, "/")
	get.Verbs, update.Verbs = []string{"get"}, []string{"update"}
	return []Rule{get, update}
}

func ask(ctx context.Context, client kubernetes.Interface, rules []Rule) (Access, error) {
	var denied syncx.Map[authorizationv1.ResourceAttributes, bool]
	questions := sets.New[authorizationv1.ResourceAttributes]()
	for _, rule := range rules {
		for _, verb := range rule.Verbs {
			questions.Insert(rule.attributes(verb))
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(8)
	for attributes := range questions {
		group.Go(func() error {
			allowed, err := isAllowed(ctx, client, attributes)
			denied.Set(attributes, !allowed)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return Access{}, err
	}
	return Access{denied: denied.Snapshot(), updated: sets.New[string]()}, nil
}

// isAllowed tries a few times. Otherwise an API server that fails one request in fifty would fail nearly every Review.
func isAllowed(ctx context.Context, client kubernetes.Interface, attributes authorizationv1.ResourceAttributes) (allowed bool, _ error) {
	question := &authorizationv1.SelfSubjectAccessReview{Spec: authorizationv1.SelfSubjectAccessReviewSpec{ResourceAttributes: &attributes}}
	isWorthRetrying := func(error) bool { return ctx.Err() == nil }
	err := retry.OnError(retry.DefaultRetry, isWorthRetrying, func() error {
		answer, err := client.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, question, metav1.CreateOptions{})
		allowed = err == nil && answer.Status.Allowed
		return err
	})
	return allowed, err
}

// Missing returns the parts of the reviewed rules that were not granted.
func (a Access) Missing(rules ...Rule) []Rule {
	var missing []Rule
	for _, rule := range rules {
		lacking := rule
		lacking.Verbs = nil
		for _, verb := range rule.Verbs {
			if a.denied[rule.attributes(verb)] {
				lacking.Verbs = append(lacking.Verbs, verb)
			}
		}
		if len(lacking.Verbs) > 0 {
			missing = append(missing, lacking)
		}
	}
	return missing
}

// Has reports whether all of the reviewed rules were granted.
func (a Access) Has(rules ...Rule) bool { return len(a.Missing(rules...)) == 0 }
