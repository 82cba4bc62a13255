package mutable

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// texts has the templates of each of the driver's classes that has any, by class and parameter name.
type texts map[string]map[string]string

func textsOf(c *cluster.Cluster) texts {
	found := texts{}
	for class := range c.Classes.All() {
		if keys := translate.MutableKeys(class); len(keys) > 0 && c.Scope.Names(class.Provisioner) {
			found[class.Name] = keys
		}
	}
	return found
}

func (t texts) equal(other texts) bool { return maps.EqualFunc(t, other, maps.Equal) }

// view is the classes' keys as they were at one time, and caches of just what those read. An edit of a key makes a new one.
type view struct {
	texts  texts
	keys   map[string]map[string]key
	tokens []translate.Token

	// Each cache is nil unless a key needs it.
	claims     *cache.Cache[corev1.PersistentVolumeClaim, *corev1.PersistentVolumeClaim]
	namespaces *cache.Cache[corev1.Namespace, *corev1.Namespace]
	caches     []cache.Runner
	// forbidden is why namespaces are needed and not cached.
	forbidden error
}

func newView(ctx context.Context, c *cluster.Cluster) *view {
	v := &view{texts: textsOf(c), keys: map[string]map[string]key{}}
	for class, templates := range v.texts {
		v.keys[class] = map[string]key{}
		for name, text := range templates {
			template, mistake := translate.ParseParameter(name, text)
			v.keys[class][name] = key{template, mistake}
			v.tokens = append(v.tokens, template.Tokens()...)
		}
	}
	core := c.Client.CoreV1().RESTClient()
	if len(v.keys) > 0 {
		v.claims = cache.New[corev1.PersistentVolumeClaim](cache.Source[corev1.PersistentVolumeClaim]{
			Client: core, Resource: "persistentvolumeclaims", Transform: v.trimClaim,
			Index: func(claim *corev1.PersistentVolumeClaim) []string { return []string{claim.Namespace} },
		})
		v.caches = append(v.caches, v.claims)
	}
	if !slices.ContainsFunc(v.tokens, translate.Token.ReadsNamespace) {
		return v
	}
	if v.forbidden = mayListNamespaces(ctx, c); v.forbidden == nil {
		v.namespaces = cache.New[corev1.Namespace](cache.Source[corev1.Namespace]{
			Client: core, Resource: "namespaces", Transform: v.trimNamespace,
		})
		v.caches = append(v.caches, v.namespaces)
	}
	return v
}

// mayListNamespaces returns only a refusal. The cache waits out any other error.
func mayListNamespaces(ctx context.Context, c *cluster.Cluster) error {
	_, err := c.Client.CoreV1().Namespaces().List(ctx, metav1.ListOptions{Limit: 1})
	if apierrors.IsForbidden(err) {
		return fmt.Errorf("it reads the claim's namespace, which takes list and watch on namespaces: %w", err)
	}
	return nil
}

func (v *view) trimClaim(claim *corev1.PersistentVolumeClaim) bool {
	if claim.Spec.VolumeName == "" || v.keys[translate.ClassOf(claim)] == nil {
		return false
	}
	*claim = corev1.PersistentVolumeClaim{
		ObjectMeta: v.trim(claim.ObjectMeta, translate.FieldClaimLabels, translate.FieldClaimAnnotations),
		Spec:       corev1.PersistentVolumeClaimSpec{VolumeName: claim.Spec.VolumeName},
	}
	return true
}

func (v *view) trimNamespace(namespace *corev1.Namespace) bool {
	*namespace = corev1.Namespace{
		ObjectMeta: v.trim(namespace.ObjectMeta, translate.FieldNamespaceLabels, translate.FieldNamespaceAnnotations),
	}
	return true
}

// trim keeps an object's identity, and the labels and annotations that a template reads through the given fields.
func (v *view) trim(meta metav1.ObjectMeta, labels, annotations string) metav1.ObjectMeta {
	isUnread := func(field string) func(key, _ string) bool {
		return func(key, _ string) bool { return !slices.Contains(v.tokens, translate.Token{Field: field, Key: key}) }
	}
	maps.DeleteFunc(meta.Labels, isUnread(labels))
	maps.DeleteFunc(meta.Annotations, isUnread(annotations))
	return metav1.ObjectMeta{
		Namespace: meta.Namespace, Name: meta.Name, UID: meta.UID, ResourceVersion: meta.ResourceVersion,
		Labels: meta.Labels, Annotations: meta.Annotations,
	}
}

func readsAlike(a, b metav1.ObjectMeta) bool {
	return maps.Equal(a.Labels, b.Labels) && maps.Equal(a.Annotations, b.Annotations)
}

// claimOf returns a PV's claim, or nil if it has none or its class has no key.
func (v *view) claimOf(pv *corev1.PersistentVolume) *corev1.PersistentVolumeClaim {
	ref := pv.Spec.ClaimRef
	claim := v.claims.Get(cache.Key(ref.Namespace, ref.Name))
	if claim == nil || claim.UID != ref.UID || claim.Spec.VolumeName != pv.Name {
		return nil
	}
	return claim
}

var errNamespaceUnseen = errors.New("the claim's namespace is not in the cache yet")

// wishFor returns what a bound PV's class asks for it. That is nothing while its claim is not in the cache.
func (v *view) wishFor(pv *corev1.PersistentVolume) wish {
	claim := v.claimOf(pv)
	if claim == nil {
		return wish{}
	}
	in := translate.Input{Name: pv.Name, Claim: claim, Class: classNamed(pv), Namespace: v.namespaces.Get(claim.Namespace)}
	noNamespace := v.forbidden
	if noNamespace == nil {
		noNamespace = queue.Race(errNamespaceUnseen)
	}
	return wishFor(v.keys[in.Class.Name], in, noNamespace)
}

// hasKeys reports whether a view, which may be nil, has any.
func (v *view) hasKeys() bool { return v != nil && len(v.keys) > 0 }
