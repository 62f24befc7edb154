# Runs the image of the Dockerfile beside this file, with a second container that serves its metrics.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
spec:
  selector:
    matchLabels:
      app: redis
  template:
    metadata:
      labels:
        app: redis
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # Only their owner can read the traces, so both containers run as one user.
      securityContext:
        runAsUser: 1000
        fsGroup: 1000
      volumes:
        # This outlives a container that is killed, but not the pod. It must hold --max-dir-size.
        - name: traces
          emptyDir:
            sizeLimit: 3Gi
      containers:
        - name: redis
          image: redis-recorded
          resources:
            limits:
              memory: 1Gi
          securityContext:
            readOnlyRootFilesystem: true
          volumeMounts:
            - name: traces
              mountPath: /traces
        # The names of call sites come from the program's files, so this has the same image.
        - name: metrics
          image: redis-recorded
          command: ["/usr/local/bin/poolscope", "watch", "/traces", "--prometheus", "--port", "9464", "--bind", "0.0.0.0"]
          ports:
            - name: metrics
              containerPort: 9464
          resources:
            limits:
              memory: 512Mi
          volumeMounts:
            - name: traces
              mountPath: /traces
              readOnly: true
