apiVersion: v1
kind: Pod
metadata:
  name: app
spec:
  # The demo has no scheduler and no kubelet: the pod gets its volume attached, but never runs.
  nodeName: demo-node
  terminationGracePeriodSeconds: 0
  containers:
    - name: app
      image: app
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: data
