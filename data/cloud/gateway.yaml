AWSTemplateFormatVersion: "2010-09-09"
Description: >-
  pretrain-flows: the private subnet's way out. It is paid by the hour, so it goes with the cluster.
Parameters:
  PublicSubnet:
    Type: AWS::EC2::Subnet::Id
  PrivateRoutes:
    Type: String
Resources:
  Address:
    Type: AWS::EC2::EIP
    Properties:
      Domain: vpc
  NatGateway:
    Type: AWS::EC2::NatGateway
    Properties:
      AllocationId: !GetAtt Address.AllocationId
      SubnetId: !Ref PublicSubnet
  RouteOut:
    Type: AWS::EC2::Route
    Properties:
      RouteTableId: !Ref PrivateRoutes
      DestinationCidrBlock: 0.0.0.0/0
      NatGatewayId: !Ref NatGateway
