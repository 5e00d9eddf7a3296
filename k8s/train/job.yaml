apiVersion: batch/v1
kind: Job
metadata:
  name: shardwell-train
spec:
  completionMode: Indexed
  completions: 2 # kustomization.yaml passes it on
  parallelism: 0
  backoffLimit: 0 # one trainer cannot start over while the others go on
  template:
    metadata:
      labels:
        shardwell/client: "true"
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: shardwell:0.3.0
          # On a synthetic log. For your own, mount it and add --data.
          args:
            - train
            - --url=$(SHARDWELL_URL)
            - --mode=sync
            - --trainers=$(TRAINERS)
            - --rank=$(RANK)
            - --name=fm-$(JOB_ID)
            - --resume # for the pods of a Job that was suspended
          envFrom:
            - configMapRef: {name: shardwell-client}
          env:
            - {name: TRAINERS, value: "0"}
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: JOB_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: SHARDWELL_TOKEN_FILE
              value: /secrets/tokens/token
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "2", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tokens, mountPath: /secrets/tokens, readOnly: true}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
      volumes:
        - name: tokens
          secret:
            secretName: shardwell-tokens
            defaultMode: 0440
            # Training and saving need only write; admin lets the job reload what it saved.
            items:
              - {key: admin, path: token}
        - name: tls
          secret:
            secretName: shardwell-tls
            optional: true
            items:
              - {key: ca.crt, path: ca.crt}
