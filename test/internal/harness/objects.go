package harness

import (
	"fmt"
	"reflect"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes/scheme"
)

// Object is any typed or unstructured API object. The methods that take one update it in place.
type Object interface {
	runtime.Object
	metav1.Object
}

// Create creates objects.
func (s *Scenario) Create(objects ...Object) {
	s.T.Helper()
	for _, o := range objects {
		s.Must(s.TryCreate(o))
	}
}

// TryCreate is Create for an object that may be refused.
func (s *Scenario) TryCreate(o Object) error {
	s.T.Helper()
	reply, err := s.resource(o).Create(s.Ctx, s.encode(o), metav1.CreateOptions{})
	return decode(o, reply, err)
}

// Get reads an object again, by its name, and says whether it exists.
func (s *Scenario) Get(o Object) bool {
	s.T.Helper()
	reply, err := s.resource(o).Get(s.Ctx, o.GetName(), metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return false
	}
	s.Must(decode(o, reply, err))
	return true
}

// Update reads an object again, calls edit to change it, and saves it. It starts over on a conflict.
func (s *Scenario) Update(o Object, edit func()) {
	s.T.Helper()
	s.update(o, edit)
}

// UpdateStatus is Update for the status.
func (s *Scenario) UpdateStatus(o Object, edit func()) {
	s.T.Helper()
	s.update(o, edit, "status")
}

func (s *Scenario) update(o Object, edit func(), subresource ...string) {
	s.T.Helper()
	s.Eventually("an update without a conflict", func() error {
		if !s.Get(o) {
			s.T.Fatalf("cannot update %s: it does not exist", describe(o))
		}
		edit()
		reply, err := s.resource(o).Update(s.Ctx, s.encode(o), metav1.UpdateOptions{}, subresource...)
		if !apierrors.IsConflict(err) {
			s.Must(decode(o, reply, err))
		}
		return err
	})
}

// Patch applies a JSON merge patch.
func (s *Scenario) Patch(o Object, patch string) {
	s.T.Helper()
	reply, err := s.resource(o).Patch(s.Ctx, o.GetName(), types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	s.Must(decode(o, reply, err))
}

// Annotate sets one annotation.
func (s *Scenario) Annotate(o Object, key, value string) {
	s.T.Helper()
	s.Patch(o, fmt.Sprintf(`{"metadata":{"annotations":{%q:%q}}}`, key, value))
}

// Delete asks for objects to be deleted, and does not wait. One that is gone already is fine.
func (s *Scenario) Delete(objects ...Object) {
	s.T.Helper()
	for _, o := range objects {
		if err := s.resource(o).Delete(s.Ctx, o.GetName(), metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
			s.Must(err)
		}
	}
}

// ForceDelete removes an object whatever its finalizers.
func (s *Scenario) ForceDelete(o Object) {
	s.T.Helper()
	s.Delete(o)
	_, err := s.resource(o).Patch(s.Ctx, o.GetName(), types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
	if !apierrors.IsNotFound(err) {
		s.Must(err)
	}
}

func (s *Scenario) resource(o Object) dynamic.ResourceInterface {
	s.T.Helper()
	resource, _ := meta.UnsafeGuessKindToResource(s.encode(o).GroupVersionKind())
	return s.Cluster.Dynamic.Resource(resource).Namespace(o.GetNamespace())
}

func (s *Scenario) encode(o Object) *unstructured.Unstructured {
	s.T.Helper()
	if u, ok := o.(*unstructured.Unstructured); ok {
		return u
	}
	kinds, _, err := scheme.Scheme.ObjectKinds(o)
	s.Must(err)
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(o)
	s.Must(err)
	u := &unstructured.Unstructured{Object: content}
	u.SetGroupVersionKind(kinds[0])
	return u
}

// decode puts a request's reply into o.
func decode(o Object, reply *unstructured.Unstructured, err error) error {
	if err != nil {
		return fmt.Errorf("%s: %w", describe(o), err)
	}
	if u, ok := o.(*unstructured.Unstructured); ok {
		u.Object = reply.Object
		return nil
	}
	reflect.ValueOf(o).Elem().SetZero()
	return runtime.DefaultUnstructuredConverter.FromUnstructured(reply.Object, o)
}

func kindOf(o Object) string {
	if u, ok := o.(*unstructured.Unstructured); ok {
		return u.GetKind()
	}
	return reflect.TypeOf(o).Elem().Name()
}

func describe(o Object) string { return kindOf(o) + " " + o.GetName() }
