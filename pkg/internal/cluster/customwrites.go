package cluster

import (
	"context"
	"net/http"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kjson "k8s.io/apimachinery/pkg/util/json"
)

// CreateCustom creates an object that has its apiVersion and kind.
func CreateCustom[T any](ctx context.Context, c *Cluster, of Custom, object *T) error {
	body, err := kjson.Marshal(object)
	if err != nil {
		return err
	}
	return of.request(c, http.MethodPost).Body(body).Do(ctx).Error()
}

// DeleteCustom fails with a Conflict if the object has changed since it was read.
func DeleteCustom(ctx context.Context, c *Cluster, of Custom, seen *metav1.ObjectMeta) error {
	body, err := kjson.Marshal(metav1.DeleteOptions{
		TypeMeta:      metav1.TypeMeta{APIVersion: "v1", Kind: "DeleteOptions"},
		Preconditions: &metav1.Preconditions{UID: &seen.UID, ResourceVersion: &seen.ResourceVersion},
	})
	if err != nil {
		return err
	}
	return of.request(c, http.MethodDelete).Name(seen.Name).Body(body).Do(ctx).Error()
}
