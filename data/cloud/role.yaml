AWSTemplateFormatVersion: "2010-09-09"
Description: "pretrain-flows: the least that a HyperPod cluster's nodes need."
Parameters:
  Bucket:
    Type: String
  Cluster:
    Type: String
  MirrorBucket:
    Type: String
    Default: ""
  MirrorKeys:
    Type: String
    Default: ""
Conditions:
  HasMirror: !Not [!Equals [!Ref MirrorBucket, ""]]
Resources:
  MirrorPolicy:
    Type: AWS::IAM::Policy
    Condition: HasMirror
    Properties:
      PolicyName: mirror
      Roles: [!Ref Role]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action:
              - s3:AbortMultipartUpload
              - s3:DeleteObject
              - s3:GetObject
              - s3:ListBucket
              - s3:ListBucketMultipartUploads
              - s3:ListMultipartUploadParts
              - s3:PutObject
            Resource:
              - !Sub "arn:${AWS::Partition}:s3:::${MirrorBucket}"
              - !Sub "arn:${AWS::Partition}:s3:::${MirrorBucket}/${MirrorKeys}"
  Role:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: sagemaker.amazonaws.com}
            Action: sts:AssumeRole
      Policies:
        - PolicyName: nodes
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: ReadScripts
                Effect: Allow
                Action: [s3:ListBucket, s3:GetObject]
                Resource:
                  - !Sub "arn:${AWS::Partition}:s3:::${Bucket}"
                  - !Sub "arn:${AWS::Partition}:s3:::${Bucket}/pretrain-flows/${Cluster}/*"
              - Sid: WriteLogs
                Effect: Allow
                Action: [logs:CreateLogGroup, logs:CreateLogStream, logs:DescribeLogStreams, logs:PutLogEvents]
                Resource: !Sub "arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/sagemaker/Clusters/${Cluster}/*"
              - Sid: WriteMetrics
                Effect: Allow
                Action: cloudwatch:PutMetricData
                Resource: "*"
                Condition:
                  StringEquals: {"cloudwatch:namespace": /aws/sagemaker/Clusters}
              - Sid: AcceptSessions
                Effect: Allow
                Action:
                  - ssmmessages:CreateControlChannel
                  - ssmmessages:CreateDataChannel
                  - ssmmessages:OpenControlChannel
                  - ssmmessages:OpenDataChannel
                Resource: "*"
              - Sid: JoinTheNetwork
                Effect: Allow
                Action:
                  - ec2:CreateNetworkInterface
                  - ec2:CreateNetworkInterfacePermission
                  - ec2:DeleteNetworkInterface
                  - ec2:DeleteNetworkInterfacePermission
                  - ec2:DescribeDhcpOptions
                  - ec2:DescribeNetworkInterfaces
                  - ec2:DescribeSecurityGroups
                  - ec2:DescribeSubnets
                  - ec2:DescribeVpcs
                  - ec2:DetachNetworkInterface
                Resource: "*"
              - Sid: TagInterfaces
                Effect: Allow
                Action: ec2:CreateTags
                Resource: !Sub "arn:${AWS::Partition}:ec2:*:*:network-interface/*"
Outputs:
  Role:
    Value: !GetAtt Role.Arn
