AWSTemplateFormatVersion: "2010-09-09"
Description: "pretrain-flows: a private bucket for a cluster's set-up scripts."
Parameters:
  Bucket:
    Type: String
Resources:
  Scripts:
    Type: AWS::S3::Bucket
    Properties:
      BucketName: !Ref Bucket
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
Outputs:
  Bucket:
    Value: !Ref Scripts
